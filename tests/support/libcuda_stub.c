// Enough of libcuda for Triton's real launcher. A launch goes to `on_launch` instead of a GPU.
#include <stdint.h>

void (*on_launch)(void **parameters, void *function, void *config);

int cuLaunchKernelEx(void *config, void *function, void **parameters, void **extra) {
  if (on_launch) on_launch(parameters, function, config);
  return 0;
}

int cuPointerGetAttribute(uint64_t *address, int attribute, uint64_t pointer) {
  *address = pointer;
  return 0;
}

#define ANSWERS(name, type, value) \
  int name(type *answer) {         \
    *answer = (type)value;         \
    return 0;                      \
  }
ANSWERS(cuCtxGetCurrent, void *, 1)
ANSWERS(cuModuleLoadData, void *, 1)
static uintptr_t functions;
ANSWERS(cuModuleGetFunction, void *, ++functions)
ANSWERS(cuDeviceGet, int, 0)
ANSWERS(cuDeviceGetAttribute, int, 232448)
ANSWERS(cuFuncGetAttribute, int, 1024)

#define SUCCEEDS(name) \
  int name() { return 0; }
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGetCount)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttributes)

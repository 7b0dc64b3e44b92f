#include "pages.h"

#include <cstdlib>
#include <map>
#include <memory>
#include <new>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace dudley::cpu {
namespace {

constexpr std::align_val_t kCacheLine{64};

struct Release {
  void operator()(float* memory) const { ::operator delete(memory, kCacheLine); }
};

struct Buffer {
  std::unique_ptr<float, Release> memory;
  Index floats = 0;
};

}  // namespace

float* scratch(int worker, int slot, Index floats) {
  thread_local std::map<std::pair<int, int>, Buffer> buffers;
  Buffer& buffer = buffers[{worker, slot}];
#ifdef __SANITIZE_ADDRESS__
  buffer.floats = -1;  // an exact fit, so that an overrun meets a red zone
#endif
  if (buffer.floats < floats) {
    buffer.memory.reset(static_cast<float*>(::operator new(floats * sizeof(float), kCacheLine)));
    buffer.floats = floats;
  }
  return buffer.memory.get();
}

void retain_freed_memory() {
  void* volatile block = std::malloc((32 << 20) - (128 << 10));  // never touched
  std::free(block);
}

void prefer_huge_pages(std::uintptr_t address, Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHuge = 2 << 20;
  const auto first = (address + kHuge - 1) / kHuge * kHuge, end = (address + bytes) / kHuge * kHuge;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace dudley::cpu

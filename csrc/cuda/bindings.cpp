// dudley_fast._C. It takes addresses and sizes, and knows nothing of torch or its ABI.
#include <algorithm>
#include <vector>

#include "../passing.h"
#include "launch.h"

namespace py = pybind11;
using namespace dudley;

DUDLEY_FROM_TUPLE(Layer, Pointer, Pointer, float, float, Type, int, int, int, int, bool);
DUDLEY_FROM_TUPLE(PrepareJob, Layer, Pointer, Type, Pointer, Pointer, Pointer);
DUDLEY_FROM_TUPLE(ProjectJob, Layer, Pointer, Type, int, Pointer, int, Pointer, Pointer, Pointer);

namespace {

template <class Job>
void launch_all(const std::vector<Job>& jobs, int device, Address stream) {
  for (std::size_t first = 0; first < jobs.size(); first += Batch<Job>::kCapacity) {
    Batch<Job> batch{};
    const std::size_t count = std::min<std::size_t>(Batch<Job>::kCapacity, jobs.size() - first);
    for (std::size_t index = 0; index < count; ++index) {
      batch.jobs[index] = jobs[first + index];
      batch.blocks += batch.jobs[index].layer.filters;
    }
    launch(batch, device, stream);
  }
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  // A local type, so that the tests' emulated build can be loaded beside this one.
  py::enum_<Type>(module, "Type", py::module_local())
      .value("float32", kFloat32)
      .value("bfloat16", kBFloat16)
      .value("float16", kFloat16);
  module.def("prepare_filters", &launch_all<PrepareJob>);
  module.def("project_grads", &launch_all<ProjectJob>);
  module.def("probe", &probe);
}

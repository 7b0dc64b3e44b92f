// dudley_fast._cpu. It takes addresses and sizes, and knows nothing of torch or its ABI.
#include "../passing.h"
#include "channelwise_bindings.h"
#include "head.h"
#include "kernels.h"
#include "norm_bindings.h"
#include "pages.h"

namespace py = pybind11;
using namespace dudley::cpu;
using dudley::callable;
using dudley::Pointer;

DUDLEY_FROM_TUPLE(Epilogue, Pointer, Pointer, bool, float, Pointer, Pointer, Pointer, Pointer);
DUDLEY_FROM_TUPLE(Filters, Pointer, Pointer, Pointer);
DUDLEY_FROM_TUPLE(Pair, Pointer, Pointer);
DUDLEY_FROM_TUPLE(Pairs, Pair, Pair, Pair, Index, Index);
DUDLEY_FROM_TUPLE(Partials, Pointer, Pointer, Pointer);
DUDLEY_FROM_TUPLE(WeightNorm, Pointer, Pointer, float, Index, Index);
DUDLEY_FROM_TUPLE(Values, Pointer, Index);
DUDLEY_FROM_TUPLE(Terms, Pointer, Pointer, Pointer, Pointer, Pointer);

namespace {

// One build's kernels, as the functions of a module.
py::module_ as_module(py::module_& parent, const char* name, const Kernels& kernels) {
  return parent.def_submodule(name)
      .def("needs",
           [needs = kernels.needs](const Conv& conv) {
             const auto [wins, method, splits, panel_floats, joins_pairs] = needs(conv);
             return py::make_tuple(wins, method, splits, panel_floats, joins_pairs);
           })
      .def("transform_filters", callable(kernels.transform_filters))
      .def("forward", callable(kernels.forward))
      .def("input_grad", callable(kernels.input_grad))
      .def("weight_grad", callable(kernels.weight_grad))
      .def("filter_scales", callable(kernels.filter_scales))
      .def("project", callable(kernels.project))
      .def("change_layout", callable(kernels.change_layout))
      .def("squared_norms", callable(kernels.squared_norms))
      .def("tangent_seed", callable(kernels.tangent_seed))
      .def("gate", callable(kernels.gate));
}

// The builds that this CPU can run, widest first.
py::dict builds(py::module_& parent) {
  py::dict found;
#ifdef DUDLEY_X86
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    found["AVX-512"] = as_module(parent, "avx512", avx512_kernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found["AVX2"] = as_module(parent, "avx2", avx2_kernels);
  }
#endif
  found["portable"] = as_module(parent, "portable", portable_kernels);
  add_channelwise(found);
  return found;
}

Objective objective(int bound, bool sums_squares, double gamma, double dv, double r1) {
  return {Bound(bound), sums_squares, gamma, dv, r1};
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  retain_freed_memory();
  using I = Index;
  py::class_<Conv>(module, "Conv")
      .def(py::init<I, I, I, I, I, I, I, I, I, I, I, I, I, I, I, I, bool, bool>());
  py::class_<Objective>(module, "Objective").def(py::init(&objective));
  module.def("critic_head", callable(critic_head));
  module.def("critic_head_backward", callable(critic_head_backward));
  module.def("prefer_huge_pages",
             [](Pointer start, std::size_t size) { prefer_huge_pages(start, size); });
  module.attr("builds") = builds(module);
  define_norms(module);
}

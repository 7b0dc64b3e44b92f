// dudley_fast._cpu. It takes addresses and sizes, and knows nothing of torch or its ABI.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "head.h"
#include "kernels.h"
#include "pages.h"

namespace py = pybind11;
using namespace dudley::cpu;

namespace {

using Address = std::uintptr_t;

template <class T = float>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// The builds that this CPU can run, widest first.
py::dict builds() {
  py::dict found;
#ifdef DUDLEY_X86
  if (__builtin_cpu_supports("avx512f")) found["AVX-512"] = avx512_kernels;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found["AVX2"] = avx2_kernels;
#endif
  found["portable"] = portable_kernels;
  return found;
}

Epilogue epilogue(Address bias, Address sample_scale, bool activates, float slope, Address mask,
                  Address signs, Address kept_mask) {
  using Byte = std::uint8_t;
  return {at(bias),       at(sample_scale), activates,          slope,
          at<Byte>(mask), at(signs),        at<Byte>(kept_mask)};
}

Filters filters(Address v, Address scale, Address panels) { return {at(v), at(scale), at(panels)}; }

Partials partials(Address weight, Address bias, Address sample_scale) {
  return {at(weight), at(bias), at(sample_scale)};
}

WeightNorm weight_norm(Address v, Address g, Index filters, Index length) {
  return {at(v), at(g), filters, length};
}

Values values(Address first, Index count) { return {at(first), count}; }

Objective objective(int bound, bool sums_squares, double gamma, double dv, double r1) {
  return {Bound(bound), sums_squares, gamma, dv, r1};
}

// A kernel as a method, whose pointers come from Python as addresses.
template <class T>
using Passed = std::conditional_t<std::is_pointer_v<T>, Address, T>;

template <class T>
T received(Passed<T> value) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(value);
  } else {
    return value;
  }
}

template <class... Arguments>
auto method(void (*Kernels::*kernel)(Arguments...)) {
  return [kernel](const Kernels& kernels, Passed<Arguments>... arguments) {
    const py::gil_scoped_release released;
    (kernels.*kernel)(received<Arguments>(arguments)...);
  };
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  retain_freed_memory();
  using I = Index;
  py::class_<Conv>(module, "Conv")
      .def(py::init<I, I, I, I, I, I, I, I, I, I, I, I, I, I, I, I, bool>());
  py::class_<Epilogue>(module, "Epilogue").def(py::init(&epilogue));
  py::class_<Filters>(module, "Filters").def(py::init(&filters));
  py::class_<Partials>(module, "Partials").def(py::init(&partials));
  py::class_<WeightNorm>(module, "WeightNorm").def(py::init(&weight_norm));
  py::class_<Values>(module, "Values").def(py::init(&values));
  py::class_<Objective>(module, "Objective").def(py::init(&objective));
  py::class_<Kernels>(module, "Kernels")
      .def("needs",
           [](const Kernels& kernels, const Conv& conv) {
             const auto [method, splits, panel_floats] = kernels.needs(conv);
             return py::make_tuple(method, splits, panel_floats);
           })
      .def("transform_filters", method(&Kernels::transform_filters))
      .def("forward", method(&Kernels::forward))
      .def("input_grad", method(&Kernels::input_grad))
      .def("weight_grad", method(&Kernels::weight_grad))
      .def("filter_scales", method(&Kernels::filter_scales))
      .def("project", method(&Kernels::project))
      .def("squared_norms", method(&Kernels::squared_norms))
      .def("tangent_seed", method(&Kernels::tangent_seed))
      .def("gate", method(&Kernels::gate));
  module.def("critic_head", &critic_head);
  module.def("critic_head_backward", &critic_head_backward);
  module.def("prefer_huge_pages", &prefer_huge_pages);
  module.def("builds", &builds);
#ifdef _OPENMP
  module.attr("has_threads") = true;
#else
  module.attr("has_threads") = false;
#endif
}

// dudley_fast._cpu. It takes addresses and sizes, and knows nothing of torch or its ABI.
#include <pybind11/pybind11.h>

#include "kernels.h"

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

template <auto kPass>
void conv_pass(const Kernels& kernels, const Conv& conv, Address source, Address v, Address scale,
               const Epilogue& e, Address target, int threads) {
  (kernels.*kPass)(conv, at(source), {at(v), at(scale)}, e, at(target), threads);
}

void weight_grad(const Kernels& kernels, const Conv& conv, Address x, Address dy, Address partials,
                 int threads) {
  kernels.weight_grad(conv, at(x), at(dy), at(partials), threads);
}

void project(const Kernels& kernels, Address partials, Index splits, Index filters, Index length,
             Address v, Address g, Address d_g, int threads) {
  kernels.project(at(partials), splits, filters, length, at(v), at(g), at(d_g), threads);
}

void gate(const Kernels& kernels, Address values, Index count, const Epilogue& e, Address out,
          int threads) {
  kernels.gate(at(values), count, e, at(out), threads);
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  using I = Index;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::class_<Conv>(module, "Conv").def(py::init<I, I, I, I, I, I, I, I, I, I, I, I, I, I, I, I>());
  py::class_<Epilogue>(module, "Epilogue").def(py::init(&epilogue));
  py::class_<Kernels>(module, "Kernels")
      .def("forward", &conv_pass<&Kernels::forward>, WithoutGil())
      .def("input_grad", &conv_pass<&Kernels::input_grad>, WithoutGil())
      .def("splits", [](const Kernels& kernels, const Conv& conv) { return kernels.splits(conv); })
      .def("weight_grad", &weight_grad, WithoutGil())
      .def("project", &project, WithoutGil())
      .def("gate", &gate, WithoutGil());
  module.def("builds", &builds);
#ifdef _OPENMP
  module.attr("has_threads") = true;
#else
  module.attr("has_threads") = false;
#endif
}

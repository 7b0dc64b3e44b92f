// The normalisation kernels, for bindings.cpp.
#pragma once

#include "../passing.h"
#include "norms.h"

DUDLEY_FROM_TUPLE(dudley::cpu::Norm, dudley::cpu::Index, dudley::cpu::Index, dudley::cpu::Index,
                  dudley::cpu::Index, bool, float);
DUDLEY_FROM_TUPLE(dudley::cpu::NormVectors, dudley::Pointer, dudley::Pointer, dudley::Pointer,
                  dudley::Pointer, dudley::Pointer, double, double);

namespace dudley::cpu {

// Adds them to those of `parent`'s builds that this CPU can run.
inline void define_norms(pybind11::module_& parent) {
  const auto define = [&](const char* build, const NormKernels& kernels) {
    if (!pybind11::hasattr(parent, build)) return;
    pybind11::module_(parent.attr(build))
        .def("normalise", callable(kernels.normalise))
        .def("normalise_backward", callable(kernels.backward))
        .def("normalise_tangent", callable(kernels.tangent));
  };
  define("portable", portable_norms);
#ifdef DUDLEY_X86
  define("avx2", avx2_norms);
  define("avx512", avx512_norms);
#endif
}

}  // namespace dudley::cpu

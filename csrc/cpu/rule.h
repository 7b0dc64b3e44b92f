// When these kernels beat oneDNN and BLAS. It is a rule, so that every run on a CPU chooses alike.
#pragma once

#include "mirrored.h"

namespace dudley::cpu {
namespace {

// Elsewhere MKL's matrix product runs at the processor's peak. On AMD's it keeps to narrow vectors.
bool blas_is_slow() {
#ifdef DUDLEY_AVX512
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

bool wins(const Conv& c) {
  // Without wide vectors and threads, only a user who asks for these kernels gets them.
#ifndef _OPENMP
  return false;
#endif
  if (kLanes < 8) return false;
  if (Thin::suits(c) || Mirrored::suits(c)) return true;
  const Index inputs = c.in_channels / c.groups, outputs = c.out_channels / c.groups;
  const Index taps = c.kernel_h * c.kernel_w;
  if (taps == 1 && c.height * c.width == 1 && c.groups == 1) {
    // A small linear layer gains by its fewer calls. A large one's rows must repay packing it.
    const bool small = inputs <= 1024 && inputs * outputs <= 1 << 17;
    return small || (blas_is_slow() && c.batch >= 16 && outputs >= kLanes);
  }
  // Few channels leave most lanes idle, which long filters make up for.
  if (c.groups == 1) return outputs >= 8;
  return least(inputs, outputs) >= (taps >= 32 ? 4 : 8);
}

}  // namespace
}  // namespace dudley::cpu

// When these kernels beat oneDNN and BLAS. It is a rule, so that every run on a CPU chooses alike.
#pragma once

#include "mirrored.h"
#include "rows.h"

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
  // Taps that lie far apart make a block as large as the image, and scratch memory is kept.
  const Shape shape{c, Kind::kForward};
  const Tiling t(shape, cheapest_tiles(shape));
  if (t.slices * Rows{t}.slice_size > 12 << 20) return false;
  if (is_depthwise(c)) return true;
  const Index inputs = c.in_channels / c.groups, outputs = c.out_channels / c.groups;
  const Index taps = c.kernel_h * c.kernel_w;
  // Narrow groups leave lanes idle and use part of each cache line, which long filters make up for.
  if (c.groups > 1) return least(inputs, outputs) >= (taps >= 32 ? 4 : 16);
  if (c.out_height * c.out_width > 1) return true;
  // With one pixel a sample, the other way is a matrix product. A small one gains here by its fewer
  // calls. A large one's filters must fill the lanes, and its rows repay packing them.
  if (taps == 1 && inputs <= 1024 && inputs * outputs <= 1 << 17) return true;
  return outputs >= 8 && (taps > 1 || (blas_is_slow() && c.batch >= 16));
}

}  // namespace
}  // namespace dudley::cpu

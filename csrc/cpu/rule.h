// When these kernels beat oneDNN and BLAS. It is a rule, so that every run on a CPU chooses alike.
#pragma once

#include "dots.h"
#include "mirrored.h"
#include "rows.h"
#include "skinny.h"

namespace dudley::cpu {
namespace {

// MKL's matrix product is tuned for Intel's processors, and far from the peak on AMD's.
bool blas_is_slow() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// A canvas spans the filter and the padding, however small the image.
bool is_possible(const Conv& c) {
  const double high = (c.kernel_h - 1.) * c.dilation_h + 2. * c.pad_h + 1;
  const double wide = (c.kernel_w - 1.) * c.dilation_w + 2. * c.pad_w + 1;
  return high * wide * round_up(c.in_channels + c.out_channels, 16) <= 1 << 28;
}

// The share of an axis's products that meet the image. oneDNN skips the others.
double live_share(const Axis& a) {
  Index live = 0;
  for (Index tap = 0; tap < a.kernel; ++tap)
    live += within(a.sources, a.offset_of(tap), a.results, a.step).count;
  return double(live) / (a.kernel * a.results);
}

bool wins(const Conv& c) {
  // Without wide vectors and threads, only a user who asks for these kernels gets them.
#ifndef _OPENMP
  return false;
#endif
  if (kLanes < 8) return false;
  if (Dots::suits(c) || Skinny::suits(c) || Thin::suits(c) || Mirrored::suits(c)) return true;
  // Taps that lie far apart make a block as large as the image, and scratch memory is kept.
  const Shape shape{c, Kind::kForward};
  const Tiling t(shape, cheapest_tiles(shape));
  if (t.slices * Rows{t}.slice_size > 12 << 20) return false;
  if (t.direct && live_share(t.down) * live_share(t.across) < 0.3) return false;
  if (narrow_width(c) || has_few_outputs(c)) return true;
  const Index inputs = c.in_channels / c.groups, outputs = c.out_channels / c.groups;
  const Index taps = c.kernel_h * c.kernel_w;
  if (c.groups > 1) {
    // Narrow groups leave lanes idle, which long filters make up for. They also use only part of
    // each cache line, which matters once the images leave the cache.
    const Index narrowest = least(inputs, outputs);
    const bool cached = c.planar_input && c.batch * input_of(c).size <= 1 << 20;
    return narrowest >= (taps >= 32 ? 4 : cached ? 8 : kLanes);
  }
  if (outputs < 8 && c.stride_h * c.stride_w > 1) return false;  // most lanes would be idle
  if (taps > 1 || c.height * c.width > 1) return true;
  // A small linear layer gains by its fewer calls. A large one's rows must repay packing it.
  return (inputs <= 1024 && inputs * outputs <= 1 << 17) || (blas_is_slow() && c.batch >= 8);
}

}  // namespace
}  // namespace dudley::cpu

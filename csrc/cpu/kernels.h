// The CPU kernels' interface. Images are float32 and channels-last; filters are planar.
#pragma once

#include <cstdint>

namespace dudley::cpu {

using Index = std::int64_t;

struct Conv {
  Index batch, height, width, out_height, out_width;
  Index in_channels, out_channels, kernel_h, kernel_w, stride_h, stride_w;
  Index pad_h, pad_w, dilation_h, dilation_w, groups;
};

// Filter o is v[o] * scale[o].
struct Filters {
  const float* v;
  const float* scale;  // or null
};

// What happens to a result before it is stored. Any pointer may be null.
struct Epilogue {
  const float* bias;
  const float* sample_scale;  // multiplies the bias
  bool activates;
  float slope;
  // The slope applies where `mask` is 0, or `signs` is not positive, or else the value itself.
  const std::uint8_t* mask;
  const float* signs;
  std::uint8_t* kept_mask;
};

struct Kernels {
  void (*forward)(const Conv&, const float* x, Filters, const Epilogue&, float* y, int threads);
  void (*input_grad)(const Conv&, const float* dy, Filters, const Epilogue&, float* dx,
                     int threads);
  // The weight gradient comes as this many partial sums, whatever the number of threads.
  Index (*splits)(const Conv&);
  void (*weight_grad)(const Conv&, const float* x, const float* dy, float* partials, int threads);
  // Adds up the partials into the first. With `g`, that becomes v's gradient under weight norm.
  void (*project)(float* partials, Index splits, Index filters, Index length, const float* v,
                  const float* g, float* d_g, int threads);
  void (*gate)(const float* values, Index count, const Epilogue&, float* out, int threads);
};

// One source, compiled for each instruction set. The last two exist on x86-64 only.
extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;

// Working memory for a worker of the calling thread. It is kept between calls, because the page
// faults of fresh memory would cost as much as a small conv.
float* scratch(int worker, int slot, Index floats);

}  // namespace dudley::cpu

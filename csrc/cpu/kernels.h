// The CPU kernels' interface. Images are float32, channels-last or planar; filters are planar.
#pragma once

#include <cstdint>

namespace dudley::cpu {

using Index = std::int64_t;

struct Conv {
  Index batch, height, width, out_height, out_width;
  Index in_channels, out_channels, kernel_h, kernel_w, stride_h, stride_w;
  Index pad_h, pad_w, dilation_h, dilation_w, groups;
  bool planar_input, planar_output;  // the layouts of x and dx, and of y and dy
};

// Filter o is v[o] * scale[o].
struct Filters {
  const float* v;
  const float* scale;   // or null
  const float* panels;  // what `transform_filters` made of them for the forward pass, or null
};

// What happens to a result before it is stored. Any pointer may be null.
struct Epilogue {
  const float* bias;
  const float* sample_scale;  // multiplies the bias
  bool activates;
  float slope;  // 0 is ReLU
  // These have the result's layout. The slope applies where `mask` is 0, or `signs` is not
  // positive, or else the value itself.
  const std::uint8_t* mask;
  const float* signs;
  std::uint8_t* kept_mask;
  const float* addend;  // added first, but never where the value's own sign decides
};

struct Pair {
  const float *x, *dy;
};

constexpr Index kMostPairs = 3;

// They are alike in shape and layout. The first `biased` also count for the bias's gradient.
struct Pairs {
  Pair of[kMostPairs];
  Index count, biased;
};

// Sums over parts of the batch, [split][filter][...]. `bias` and `sample_scale` may be null.
struct Partials {
  float *weight, *bias;
  const float* sample_scale;  // weighs the first pair's samples in the bias's gradient
};

// Without `g`, the weight is `gain` times `v`.
struct WeightNorm {
  const float *v, *g;
  float gain;
  Index filters, length;
};

// What a caller must know of a conv. Only `wins` depends on a layout, and none of it on the
// threads.
struct Needs {
  bool wins;           // whether these kernels are faster than PyTorch's
  const char* method;  // "winograd", "direct", "thin", "mirrored", "dots", "skinny" or null
  Index splits;
  Index panel_floats;  // 0 where transformed filters are not worth keeping for another pass
  bool joins_pairs;    // whether the weight gradient takes more than one
};

struct Kernels {
  Needs (*needs)(const Conv&);
  void (*transform_filters)(const Conv&, Filters, float* panels, int threads);
  void (*forward)(const Conv&, const float* x, Filters, const Epilogue&, float* y, int threads);
  void (*input_grad)(const Conv&, const float* dy, Filters, const Epilogue&, float* dx,
                     int threads);
  void (*weight_grad)(const Conv&, const Pairs&, Partials, int threads);
  void (*filter_scales)(WeightNorm, float* scales, int threads);
  // Adds up a weight's partials, and takes them back to v and g. `d_v` may be the first partial.
  void (*project)(WeightNorm, const float* partials, Index splits, float* d_v, float* d_g,
                  int threads);
  void (*gate)(const float* values, Index count, const Epilogue&, float* out, int threads);
  // From channels-last to planar, or back.
  void (*change_layout)(const float* images, Index samples, Index channels, Index pixels,
                        bool to_planar, float* out, int threads);
  void (*squared_norms)(const float* g, Index samples, Index length, float* out, int threads);
  // u = c x + 2 e g, with one c and one e a sample.
  void (*tangent_seed)(const float* x, const float* g, const float* c, const float* e,
                       Index samples, Index length, float* u, int threads);
};

// One source, compiled for each instruction set. The last two exist on x86-64 only.
extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;

}  // namespace dudley::cpu

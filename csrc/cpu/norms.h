// The interface of the normalisation kernels. Images are float32 and channels-last.
#pragma once

#include "kernels.h"

namespace dudley::cpu {

// Each set of `rows` pixels, with `width` neighbouring channels, has one mean and one variance.
struct Norm {
  Index sets, rows, channels, width;
  bool frozen;  // those are the running statistics
  float slope;  // 0 is ReLU, and 1 no activation
};

// Any pointer may be null. Unless they are frozen, running statistics are updated: from one set.
struct NormVectors {
  const float *weight, *bias;
  float *running_mean, *running_var;
  std::int64_t* batches;
  double momentum, eps;
};

// `statistics` is [set][Statistic][channel]. The later passes read no parameter but these copies.
enum Statistic { kMean, kScale, kWeight, kUnbiasedVariance, kBias, kStatistics };

struct NormKernels {
  void (*normalise)(Norm, const float* x, NormVectors, float* statistics, float* y, int threads);
  // `d_weight` and `d_bias` are both null, or neither.
  void (*backward)(Norm, const float* x, const float* statistics, const float* dy, float* dx,
                   float* d_weight, float* d_bias, int threads);
  // The backward pass of `backward`, for a gradient `u` of its dx.
  void (*tangent)(Norm, const float* x, const float* statistics, const float* dy, const float* u,
                  float* d_dy, float* d_x, float* d_weight, float* d_bias, int threads);
};

extern const NormKernels portable_norms, avx2_norms, avx512_norms;

}  // namespace dudley::cpu

// What the host asks of the kernels: one job a layer, many jobs a launch.
#pragma once

#include <cstdint>

namespace dudley {

using Address = std::uintptr_t;  // 0 stands for an absent tensor

enum Type : int { kFloat32, kBFloat16, kFloat16 };

// A layer's parameters. Without `g`, the weight is `gain` times `v`.
struct Layer {
  Address v, g;
  float gain, bias_gain;
  Type type;
  int filters;
  int group_filters;
  int width;    // input channels of one filter
  int length;   // values of one filter
  bool planar;  // whether `v` is planar; everything else is channels-last
};

struct PrepareJob {
  Layer layer;
  Address weight;
  Type weight_type;
  Address transposed;  // float32. Where it is given, both copies are rounded to TF32
  Address bias, bias_copy;  // of the layer's type
};

struct ProjectJob {
  Layer layer;
  Address partials;
  Type partials_type;
  int splits;
  Address bias_partials;  // float32
  int bias_splits;
  Address d_v, d_g, d_bias;
};

// Passed by value, so that a launch copies nothing beforehand and a CUDA graph can hold it.
template <class Job>
struct Batch {
  static constexpr int kCapacity = 32;
  Job jobs[kCapacity];
  int blocks;  // one a filter
};

static_assert(sizeof(Batch<ProjectJob>) <= 4096, "a kernel's arguments must fit in 4 KiB");

}  // namespace dudley

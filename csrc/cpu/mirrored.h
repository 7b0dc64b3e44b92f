// A stride-1 layer with a few outputs, as a critic's map of logits or a generator's image has.
//
// It is the adjoint of a thin layer with flipped filters, whose passes so serve in other roles.
#pragma once

#include "thin.h"
#include "vectors.h"

namespace dudley::cpu {
namespace {

struct Mirrored {
  const Conv c;
  const Thin thin{{adjoint(c)}};
  const Images few = output_of(c);
  const Index taps = c.kernel_h * c.kernel_w, size = c.out_channels * c.in_channels * taps;

  static Conv adjoint(const Conv& c) {
    Conv other = c;
    other.height = c.out_height, other.width = c.out_width, other.in_channels = c.out_channels;
    other.out_height = c.height, other.out_width = c.width, other.out_channels = c.in_channels;
    other.pad_h = c.kernel_h - 1 - c.pad_h, other.pad_w = c.kernel_w - 1 - c.pad_w;
    other.planar_input = c.planar_output, other.planar_output = c.planar_input;
    return other;
  }

  static bool suits(const Conv& c) {
    return c.stride_h == 1 && c.stride_w == 1 && c.pad_h < c.kernel_h && c.pad_w < c.kernel_w &&
           c.out_height * c.out_width >= 9 && Thin::suits(adjoint(c));
  }

  // Calls visit(filter, index in this layer's weight, index in the adjoint's).
  template <class Visit>
  DUDLEY_INLINE void each_weight(Visit visit) const {
    for (Index o = 0, at = 0; o < c.out_channels; ++o) {
      for (Index channel = 0; channel < c.in_channels; ++channel) {
        const Index last = (channel * c.out_channels + o + 1) * taps - 1;
        for (Index tap = 0; tap < taps; ++tap) visit(o, at++, last - tap);
      }
    }
  }

  Filters flipped(Filters w) const {
    float* out = shared_scratch(Shared::kMirrored, size);
    each_weight(
        [&](Index o, Index at, Index to) { out[to] = w.v[at] * (w.scale ? w.scale[o] : 1); });
    return {out, nullptr, nullptr};
  }

  void forward(const float* x, Filters w, const Epilogue& e, float* y, int threads) const {
    thin.input_grad(x, flipped(w), y, threads);
    finish_in_place(y, few, c.batch, e, threads);
  }

  void input_grad(const float* dy, Filters w, const Epilogue& e, float* dx, int threads) const {
    thin.forward(dy, flipped(w), e, dx, threads);
  }

  // In one split.
  void weight_grad(const float* x, const float* dy, Partials out, int threads) const {
    float* partials = shared_scratch(Shared::kMirrored, thin.splits * size);
    thin.weight_grad(dy, x, {partials, nullptr, nullptr}, threads);
    for (Index split = 1; split < thin.splits; ++split)
      add_to(partials, partials + split * size, size);
    each_weight([&](Index, Index at, Index from) { out.weight[at] = partials[from]; });

    for (Index o = 0; o < c.out_channels && out.bias; ++o) {
      double total = 0;
      for (Index sample = 0; sample < c.batch; ++sample) {
        double sum = 0;
        for (Index k = 0; k < few.pixels; ++k) sum += dy[few.at(sample, 0, k, o)];
        total += sum * (out.sample_scale ? out.sample_scale[sample] : 1);
      }
      out.bias[o] = total;
    }
  }
};

}  // namespace
}  // namespace dudley::cpu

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
  const Index taps = c.kernel_h * c.kernel_w, size = c.out_channels * c.in_channels * taps;

  static Conv adjoint(const Conv& c) {
    Conv other = c;
    other.height = c.out_height, other.width = c.out_width, other.in_channels = c.out_channels;
    other.out_height = c.height, other.out_width = c.width, other.out_channels = c.in_channels;
    other.pad_h = c.kernel_h - 1 - c.pad_h, other.pad_w = c.kernel_w - 1 - c.pad_w;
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
    float* out = shared_scratch(1, size);
    each_weight(
        [&](Index o, Index at, Index to) { out[to] = w.v[at] * (w.scale ? w.scale[o] : 1); });
    return {out, nullptr, nullptr};
  }

  void forward(const float* x, Filters w, const Epilogue& e, float* y, int threads) const {
    thin.input_grad(x, flipped(w), y, threads);
    const Index length = c.out_height * c.out_width * c.out_channels;
    share_vectors(c.batch, length, threads, [&](Index sample) {
      for (Index o = 0; o < c.out_channels && e.bias; ++o) {
        const float bias = e.bias[o] * (e.sample_scale ? e.sample_scale[sample] : 1);
        for (Index k = o; k < length; k += c.out_channels) y[sample * length + k] += bias;
      }
      if (e.activates) activate_run(e, y, y, sample * length, length);
    });
  }

  void input_grad(const float* dy, Filters w, const Epilogue& e, float* dx, int threads) const {
    thin.forward(dy, flipped(w), e, dx, threads);
  }

  // In one split.
  void weight_grad(const float* x, const float* dy, Partials out, int threads) const {
    float* partials = shared_scratch(1, thin.splits * size);
    thin.weight_grad(dy, x, {partials, nullptr, nullptr}, threads);
    for (Index split = 1; split < thin.splits; ++split)
      add_to(partials, partials + split * size, size);
    each_weight([&](Index, Index at, Index from) { out.weight[at] = partials[from]; });

    const Index length = c.out_height * c.out_width * c.out_channels;
    for (Index o = 0; o < c.out_channels && out.bias; ++o) {
      double total = 0;
      for (Index sample = 0; sample < c.batch; ++sample) {
        double sum = 0;
        for (Index k = o; k < length; k += c.out_channels) sum += dy[sample * length + k];
        total += sum * (out.sample_scale ? out.sample_scale[sample] : 1);
      }
      out.bias[o] = total;
    }
  }
};

}  // namespace
}  // namespace dudley::cpu

// A layer that gives a few numbers a sample, as a critic's score is. Each is a dot product with the
// whole sample, so the lanes run along that.
#pragma once

#include "vectors.h"

namespace dudley::cpu {
namespace {

// Whether each filter spans a whole sample, as a linear layer's does.
bool covers(const Conv& c) {
  return c.groups == 1 && c.height == c.kernel_h && c.width == c.kernel_w &&
         c.out_height * c.out_width == 1 && c.pad_h == 0 && c.pad_w == 0;
}

struct Dots {
  static constexpr Index kChunk =
      1024;  // of a sample's values, whose sums stay in the nearest cache

  const Conv& c;
  const Images images = input_of(c);
  const Index length = images.size, filters = c.out_channels;
  const Index splits = most(1, least(kMaxSplits, c.batch / 256));

  static bool suits(const Conv& c) { return covers(c) && c.out_channels < 8; }

  bool has_filters_order() const { return images.planar || images.pixels == 1; }

  // Where a filter has the tap for this value of a channels-last sample.
  Index tap_of(Index k) const { return k % c.in_channels * images.pixels + k / c.in_channels; }

  // In the samples' order, and not scaled.
  const float* ordered(Filters w) const {
    if (has_filters_order()) return w.v;
    float* out = shared_scratch(Shared::kFilters, filters * length);
    for (Index o = 0; o < filters; ++o) {
      change_layout(w.v + o * length, 1, c.in_channels, images.pixels, false, out + o * length, 1);
    }
    return out;
  }

  static DUDLEY_INLINE void add_multiple(float* target, bool first, float factor,
                                         const float* source, Index floats) {
    each_vector(
        floats, DUDLEY_LAMBDA(Index k, Index count) {
          const Vec before = first ? Vec{} : load(target + k, count);
          store(target + k, before + factor * load(source + k, count), count);
        });
  }

  void forward(const float* x, Filters w, const Epilogue& e, float* y, int threads) const {
    const float* weights = ordered(w);
    share_vectors(c.batch, filters * length, threads, [&](Index sample) {
      for (Index o = 0; o < filters; ++o) {
        const float sum = dot(x + sample * length, weights + o * length, length);
        y[sample * filters + o] = sum * (w.scale ? w.scale[o] : 1);
      }
    });
    finish_in_place(y, output_of(c), c.batch, e, threads);
  }

  void input_grad(const float* dy, Filters w, const Epilogue& e, float* dx, int threads) const {
    const float* weights = ordered(w);
    share_vectors(c.batch, filters * length, threads, [&](Index sample) {
      for (Index o = 0; o < filters; ++o) {
        const float factor = dy[sample * filters + o] * (w.scale ? w.scale[o] : 1);
        add_multiple(dx + sample * length, o == 0, factor, weights + o * length, length);
      }
    });
    finish_in_place(dx, images, c.batch, e, threads);
  }

  void weight_grad(const float* x, const float* dy, Partials out, int threads) const {
    const Index chunks = ceil_div(length, kChunk);
    share_vectors(splits * filters * chunks, least(length, kChunk) * c.batch / splits, threads,
                  [&](Index item) {
                    const Index split = item / chunks / filters, o = item / chunks % filters;
                    const Index begin = c.batch * split / splits,
                                end = c.batch * (split + 1) / splits;
                    const Span chunk = part(item % chunks, kChunk, length);
                    alignas(64) float sums[kChunk];
                    double bias = 0;
                    for (Index sample = begin; sample < end; ++sample) {
                      const float delta = dy[sample * filters + o];
                      add_multiple(sums, sample == begin, delta, x + sample * length + chunk.first,
                                   chunk.count);
                      bias += delta * (out.sample_scale ? out.sample_scale[sample] : 1);
                    }
                    if (out.bias && !chunk.first) out.bias[split * filters + o] = bias;
                    float* filter = out.weight + (split * filters + o) * length;
                    if (has_filters_order()) {
                      __builtin_memcpy(filter + chunk.first, sums, chunk.count * sizeof(float));
                    } else {
                      for (Index k = 0; k < chunk.count; ++k)
                        filter[tap_of(chunk.first + k)] = sums[k];
                    }
                  });
  }
};

}  // namespace
}  // namespace dudley::cpu

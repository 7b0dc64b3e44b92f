// A 1 x 1 conv from planar images to planar images, one of which has a few channels. Each result is
// a weighted sum of whole planes, so nothing is transposed.
#pragma once

#include "images.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

bool mixes_planes(const Conv& c) {
  const auto has_planes = [](const Images& images) {
    return images.planar || images.channels == 1;
  };
  return c.kernel_h * c.kernel_w == 1 && c.stride_h == 1 && c.stride_w == 1 && !c.pad_h &&
         !c.pad_w && has_planes(input_of(c)) && has_planes(output_of(c));
}

struct PlaneMix {
  static constexpr Index kChunk = 1024;  // pixels

  const Images from, to;
  const float* weights;
  Index source_step, result_step;  // in `weights`

  // It sums in the order of the thin kernels, so the layout changes no bit.
  void operator()(const float* source, Index batch, const Epilogue& e, float* result,
                  int threads) const {
    const Index chunks = ceil_div(from.pixels, kChunk);
    share(batch * chunks, threads, [&](Index item) {
      const Index sample = item / chunks;
      const Span pixels = part(item % chunks, kChunk, from.pixels);
      alignas(64) float sums[kChunk];
      for (Index o = 0; o < to.channels; ++o) {
        const Vec bias = Vec{} + bias_of(e, sample, o, 1)[0];
        for (Index channel = 0; channel < from.channels; ++channel) {
          const float weight = weights[channel * source_step + o * result_step];
          const float* plane = source + sample * from.size + channel * from.pixels + pixels.first;
          each_vector(
              pixels.count, DUDLEY_LAMBDA(Index k, Index count) {
                store(sums + k,
                      (channel ? load(sums + k) : bias) + weight * load(plane + k, count));
              });
        }
        write_planes(sums, 1, pixels.count, e, result,
                     sample * to.size + o * to.pixels + pixels.first, 0);
      }
    });
  }
};

}  // namespace
}  // namespace dudley::cpu

// The kernels that are not convs: weight norm both ways, epilogues, layouts, and R1's two ends.
#pragma once

#include "images.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

float dot(const float* a, const float* b, Index length) {
  constexpr Index kRun = 4096;  // so that rounding does not grow with an image's size
  double total = 0;
  for (Index k = 0; k < length;) {
    const Index end = least(length, k + kRun);
    Vec sums[4] = {}, rest{};
    for (; k + 4 * kLanes <= end; k += 4 * kLanes) {
      DUDLEY_UNROLL for (int n = 0; n < 4; ++n) {
        sums[n] += load(a + k + n * kLanes) * load(b + k + n * kLanes);
      }
    }
    for (; k < end; k += kLanes) rest += load(a + k, end - k) * load(b + k, end - k);
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]) + rest);
  }
  return total;
}

float filter_norm(const float* v, Index length) {
  const float square = dot(v, v, length);
  return square < __FLT_MIN__ ? 1 : __builtin_sqrtf(square);
}

void filter_scales(WeightNorm w, float* scales, int threads) {
  share_vectors(w.filters, w.g ? w.length : 1, threads, [&](Index o) {
    scales[o] = w.g ? w.g[o] / filter_norm(w.v + o * w.length, w.length) : w.gain;
  });
}

void project(WeightNorm w, const float* partials, Index splits, float* d_v, float* d_g,
             int threads) {
  const Index length = w.length;
  share_vectors(w.filters, splits * length, threads, [&](Index o) {
    float* d = d_v + o * length;
    if (d_v != partials) __builtin_memcpy(d, partials + o * length, length * sizeof(float));
    for (Index split = 1; split < splits; ++split) {
      add_to(d, partials + (split * w.filters + o) * length, length);
    }
    if (const float gain = w.gain; !w.g && gain != 1) {
      each_vector(
          length,
          DUDLEY_LAMBDA(Index k, Index count) { store(d + k, load(d + k, count) * gain, count); });
    }
    if (!w.g) return;
    const float *v = w.v + o * length, norm = filter_norm(v, length);
    d_g[o] = dot(v, d, length) / norm;
    const float along = d_g[o] / norm, scale = w.g[o] / norm;
    each_vector(
        length, DUDLEY_LAMBDA(Index k, Index count) {
          store(d + k, (load(d + k, count) - load(v + k, count) * along) * scale, count);
        });
  });
}

void gate(const float* values, Index count, const Epilogue& e, float* out, int threads) {
  share(ceil_div(count, kItemFloats), threads, [&](Index item) {
    const Index first = item * kItemFloats;
    activate_run(e, values, out, first, least(kItemFloats, count - first));
  });
}

// The whole epilogue, in place, for a result with a few channels.
void finish_in_place(float* values, const Images& images, Index batch, const Epilogue& e,
                     int threads) {
  if (!e.bias && !e.activates && !e.addend) return;
  share_vectors(batch, images.size, threads, [&](Index sample) {
    for (Index channel = 0; channel < images.channels && e.bias; ++channel) {
      const float bias = e.bias[channel] * (e.sample_scale ? e.sample_scale[sample] : 1);
      float* first = values + images.at(sample, 0, 0, channel);
      for (Index k = 0; k < images.pixels; ++k) first[k * images.pixel_step] += bias;
    }
    if (e.activates || e.addend) activate_run(e, values, values, sample * images.size, images.size);
  });
}

void change_layout(const float* images, Index samples, Index channels, Index pixels, bool to_planar,
                   float* out, int threads) {
  constexpr Index kPixels = 256, kChannels = 64;
  const Images from{1, pixels, channels, !to_planar}, to{1, pixels, channels, to_planar};
  const Index wide = ceil_div(pixels, kPixels), sizes[] = {kPixels * kChannels};
  const int useful = least(threads, ceil_div(samples * from.size, kItemFloats)) > 1 ? threads : 1;
  share(samples * wide, useful, sizes, [&](Index item, float** buffers) {
    for (Index k = 0; k * kChannels < channels; ++k) {
      const Region r{
          item / wide, {0, 1}, part(item % wide, kPixels, pixels), part(k, kChannels, channels)};
      const Sheet sheet{buffers[0], 0, kChannels};
      read_inside(images, from, r, sheet);
      to_planar ? write_planar(sheet, {}, out, to, r) : write_channels_last(sheet, {}, out, to, r);
    }
  });
}

void squared_norms(const float* g, Index samples, Index length, float* out, int threads) {
  share_vectors(samples, length, threads,
                [&](Index k) { out[k] = dot(g + k * length, g + k * length, length); });
}

void tangent_seed(const float* x, const float* g, const float* c, const float* e, Index samples,
                  Index length, float* u, int threads) {
  share_vectors(samples, length, threads, [=](Index sample) {
    const float of_x = c[sample], of_g = 2 * e[sample];
    each_vector(
        length, DUDLEY_LAMBDA(Index k, Index count) {
          const Index at = sample * length + k;
          store(u + at, of_x * load(x + at, count) + of_g * load(g + at, count), count);
        });
  });
}

}  // namespace
}  // namespace dudley::cpu

// A scale for each sample's channel, noise, a bias and LeakyReLU, in one pass each way.
#include "channelwise.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

using Bytes = std::int8_t __attribute__((vector_size(kLanes)));

DUDLEY_INLINE void keep_signs(std::uint8_t* mask, Ints on, Index count) {
  const Bytes bytes = __builtin_convertvector(on & 1, Bytes);
  __builtin_memcpy(mask, &bytes, count);
}

DUDLEY_INLINE Ints kept_signs(const std::uint8_t* mask, Index count) {
  Bytes bytes{};
  __builtin_memcpy(&bytes, mask, count);
  return __builtin_convertvector(bytes, Ints) != 0;
}

// A slope of 0 selects, so that an infinity gives no NaN.
DUDLEY_INLINE Vec gated(Vec values, Ints on, float slope) {
  return on ? values : slope ? values * slope : Vec{};
}

// Calls work(sample, band, pixels), where bands and pixels are counted through the batch.
template <class Work>
void each_band(const Modulation& m, int threads, Work work) {
  share(m.batch * m.bands, threads, [&](Index item) {
    const Index first = m.pixels * item / m.bands;
    work(item / m.bands, item, Span{first, m.pixels * (item + 1) / m.bands - first});
  });
}

}  // namespace

template <int kWidth>
void modulate(const Modulation& modulation, const float* x, Modulators given, float* y,
              std::uint8_t* mask, int threads) {
  each_band(modulation, threads, [=](Index sample, Index, Span pixels) {
    const Modulation m = modulation;  // a copy, which no store can be taken to change
    const float *scale = given.scale + sample * m.channels, *bias = given.bias;
    for (Index pixel = pixels.first; pixel < pixels.end(); ++pixel) {
      const float noise = given.noise ? given.noise[pixel] : 0;
      each_vector(
          m.channels, DUDLEY_LAMBDA(Index k, Index count) {
            const Index at = pixel * m.channels + k;
            Vec z = load(x + at, count) * load(scale + k, count) + noise;
            if (bias) z += load(bias + k, count);
            if (m.activates) {
              const Ints on = m.slope ? z > 0 : ~(z <= 0);  // ReLU counts NaN in
              if (mask) keep_signs(mask + at, on, count);
              z = gated(z, on, m.slope);
            }
            store(y + at, z * m.gain, count);
          });
    }
  });
}

template <int kWidth>
void modulate_backward(const Modulation& modulation, const float* dy, const std::uint8_t* mask,
                       const float* x, const float* scale, float* dx, Modulators grads,
                       int threads) {
  each_band(modulation, threads, [=](Index sample, Index band, Span pixels) {
    const Modulation m = modulation;
    const auto cleared = [&](float* sums) {
      if (sums) clear(sums += band * m.channels, m.channels);
      return sums;
    };
    float *d_scale = cleared(grads.scale), *d_bias = cleared(grads.bias);
    for (Index pixel = pixels.first; pixel < pixels.end(); ++pixel) {
      Vec d_noise{};
      each_vector(
          m.channels, DUDLEY_LAMBDA(Index k, Index count) {
            const Index at = pixel * m.channels + k;
            Vec dz = load(dy + at, count) * m.gain;
            if (m.activates) dz = gated(dz, kept_signs(mask + at, count), m.slope);
            d_noise += dz;
            if (dx) store(dx + at, dz * load(scale + sample * m.channels + k, count), count);
            if (d_bias) store(d_bias + k, load(d_bias + k, count) + dz, count);
            if (d_scale) {
              store(d_scale + k, load(d_scale + k, count) + dz * load(x + at, count), count);
            }
          });
      if (grads.noise) grads.noise[pixel] = sum_lanes(d_noise);
    }
  });
}

template void modulate<kLanes>(const Modulation&, const float*, Modulators, float*, std::uint8_t*,
                               int);
template void modulate_backward<kLanes>(const Modulation&, const float*, const std::uint8_t*,
                                        const float*, const float*, float*, Modulators, int);

}  // namespace dudley::cpu

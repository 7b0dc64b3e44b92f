// A modulated conv's factors for its output, in one pass each way.
#include "channelwise.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

// A vector's worth of short kernels share the sums across lanes.
void kernel_energies(const float* kernels, Index count, Index taps, float* out) {
  for (Index first = 0; first < count; first += kLanes) {
    const Index some = least(kLanes, count - first);
    Vec sums[kLanes] = {};
    each_vector(
        taps, DUDLEY_LAMBDA(Index at, Index lanes) {
          DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k) {
            const Vec values = load(kernels + (first + least(k, some - 1)) * taps + at, lanes);
            sums[k] += values * values;
          }
        });
    store(out + first, sum_each(sums), some);
  }
}

}  // namespace

template <int kWidth>
void demodulate(const Demodulation& sizes, const float* weight, const float* scale, float eps,
                float* energy, float* factors, int threads) {
  const Demodulation d = sizes;
  share_vectors(d.filters, d.channels * (d.taps + d.samples), threads, [=](Index filter) {
    float* own = energy + filter * d.channels;
    kernel_energies(weight + filter * d.channels * d.taps, d.channels, d.taps, own);
    for (Index sample = 0; sample < d.samples; ++sample) {
      Vec sum{};
      each_vector(
          d.channels, DUDLEY_LAMBDA(Index k, Index count) {
            const Vec scales = load(scale + sample * d.channels + k, count);
            sum += scales * scales * load(own + k, count);
          });
      factors[sample * d.filters + filter] = 1 / __builtin_sqrtf(sum_lanes(sum) + eps);
    }
  });
}

template <int kWidth>
void demodulate_backward(const Demodulation& sizes, const float* dy, const float* factors,
                         const float* energy, const float* weight, const float* scale,
                         float* d_weight, float* d_scale, int threads) {
  const Demodulation d = sizes;
  // Twice the gradients of the sums under the roots.
  float* pulls = shared_scratch(Shared::kRows, d.samples * d.filters);
  for (Index k = 0; k < d.samples * d.filters; ++k)
    pulls[k] = -dy[k] * (factors[k] * factors[k] * factors[k]);
  const auto of_filter = [=](Index filter) {
    const Index length = d.channels * d.taps;
    float* row = d_weight + filter * length;
    each_vector(
        d.channels, DUDLEY_LAMBDA(Index k, Index count) {
          Vec sum{};
          for (Index sample = 0; sample < d.samples; ++sample) {
            const Vec scales = load(scale + sample * d.channels + k, count);
            sum += pulls[sample * d.filters + filter] * scales * scales;
          }
          for (Index lane = 0; lane < count; ++lane) {
            float* kernel = row + (k + lane) * d.taps;
            each_vector(
                d.taps, DUDLEY_LAMBDA(Index tap, Index taps) {
                  store(kernel + tap, Vec{} + sum[lane], taps);
                });
          }
        });
    each_vector(
        length, DUDLEY_LAMBDA(Index k, Index count) {
          store(row + k, load(row + k, count) * load(weight + filter * length + k, count), count);
        });
  };
  const auto of_sample = [=](Index sample) {
    float* sums = d_scale + sample * d.channels;
    clear(sums, d.channels);
    for (Index filter = 0; filter < d.filters; ++filter) {
      const float pull = pulls[sample * d.filters + filter], *own = energy + filter * d.channels;
      each_vector(
          d.channels, DUDLEY_LAMBDA(Index k, Index count) {
            store(sums + k, load(sums + k, count) + pull * load(own + k, count), count);
          });
    }
    for (Index k = 0; k < d.channels; ++k) sums[k] *= scale[sample * d.channels + k];
  };
  if (d_weight) share_vectors(d.filters, d.channels * (d.taps + d.samples), threads, of_filter);
  if (d_scale) share_vectors(d.samples, d.filters * d.channels, threads, of_sample);
}

template void demodulate<kLanes>(const Demodulation&, const float*, const float*, float, float*,
                                 float*, int);
template void demodulate_backward<kLanes>(const Demodulation&, const float*, const float*,
                                          const float*, const float*, const float*, float*, float*,
                                          int);

}  // namespace dudley::cpu

// The kernels that are not convs: weight norm both ways, the gate, and the two ends of R1.
#pragma once

#include "epilogue.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

constexpr Index kItemFloats = 1 << 15;  // less is not worth another thread

// Calls work(index) for each of `count` vectors, which cost `floats` each.
template <class Work>
void share_vectors(Index count, Index floats, int threads, Work work) {
  const Index step = ceil_div(kItemFloats, floats);
  share(ceil_div(count, step), threads, [&](Index item) {
    for (Index k = item * step; k < least(count, (item + 1) * step); ++k) work(k);
  });
}

float dot(const float* a, const float* b, Index length) {
  constexpr Index kRun = 4096;  // so that rounding does not grow with an image's size
  double total = 0;
  for (Index k = 0; k < length;) {
    const Index end = least(length, k + kRun);
    Vec sums[4] = {};
    while (k + 4 * kLanes <= end) {
      DUDLEY_UNROLL for (Vec& sum : sums) sum += load(a + k) * load(b + k), k += kLanes;
    }
    for (; k < end; k += kLanes) sums[0] += load(a + k, end - k) * load(b + k, end - k);
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return total;
}

float filter_norm(const float* v, Index length) {
  const float square = dot(v, v, length);
  return square < __FLT_MIN__ ? 1 : __builtin_sqrtf(square);
}

void filter_scales(WeightNorm w, float* scales, int threads) {
  share_vectors(w.filters, w.length, threads,
                [&](Index o) { scales[o] = w.g[o] / filter_norm(w.v + o * w.length, w.length); });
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

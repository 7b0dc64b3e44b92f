// A linear layer, or a conv that covers its input, on a few samples.
//
// These would not repay packing the weights. Each pass reads them in place, and gives a thread the
// same filters, which so stay in its cache.
#pragma once

#include "dots.h"
#include "gemm.h"

namespace dudley::cpu {
namespace {

struct Skinny {
  static constexpr Index kMostSamples = 16, kStreams = 16;  // filters that are read side by side
  static constexpr int kSamples = 4, kFilters = kLanes / kSamples;  // of the forward pass's tile

  const Conv& c;
  const Images images = input_of(c);
  const Index length = images.size, filters = c.out_channels, panels = ceil_div(length, kPanel);
  const bool has_filters_order = images.planar || images.pixels == 1;

  static bool suits(const Conv& c) {
    const Index length = input_of(c).size;
    return covers(c) && c.batch <= (length > 1024 ? kMostSamples / 2 : kMostSamples) &&
           c.out_channels >= 8 && length >= 2 * kPanel;
  }

  // The last panel may overlap the one before.
  Index start_of(Index panel) const { return least(panel * kPanel, length - kPanel); }

  void copy_in_filters_order(const float* x, float* out, int threads) const {
    if (!has_filters_order)
      return change_layout(x, c.batch, c.in_channels, images.pixels, true, out, threads);
    __builtin_memcpy(out, x, c.batch * length * sizeof(float));
  }

  void forward(const float* x, Filters w, const Epilogue& e, float* y, int threads) const {
    if (!has_filters_order) {
      float* ordered = shared_scratch(Shared::kRows, c.batch * length);
      copy_in_filters_order(x, ordered, threads), x = ordered;
    }
    share_vectors(ceil_div(filters, kFilters), kFilters * length, threads, [&](Index item) {
      const Span some = part(item, kFilters, filters);
      for (Index first = 0; first < c.batch; first += kSamples) {
        const Span samples{first, least(kSamples, c.batch - first)};
        const Vec sums = dots(w.v, some, x, samples);
        for (Index n = samples.first; n < samples.end(); ++n) {
          for (Index o = some.first; o < some.end(); ++o) {
            const float bias = e.bias ? e.bias[o] * (e.sample_scale ? e.sample_scale[n] : 1) : 0;
            const float sum = sums[(n - first) * kFilters + o - some.first];
            y[n * filters + o] = sum * (w.scale ? w.scale[o] : 1) + bias;
          }
        }
      }
    });
    if (e.activates || e.addend) activate_run(e, y, y, 0, c.batch * filters);
  }

  // As [sample][filter].
  __attribute__((noinline)) Vec dots(const float* v, Span some, const float* x,
                                     Span samples) const {
    const float *lines[kFilters], *rows[kSamples];
    for (int k = 0; k < kFilters; ++k)
      lines[k] = v + least(some.first + k, some.end() - 1) * length;
    for (int k = 0; k < kSamples; ++k)
      rows[k] = x + least(samples.first + k, samples.end() - 1) * length;
    Vec sums[kLanes] = {};
    const Index ahead = samples.first ? 0 : kFilters * length;
    each_vector(
        length, DUDLEY_LAMBDA(Index at, Index count) {
          DUDLEY_UNROLL for (const float* line : lines) prefetch(line, at + ahead);
          DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k) {
            sums[k] += load(rows[k / kFilters] + at, count) * load(lines[k % kFilters] + at, count);
          }
        });
    return sum_each(sums);
  }

  void input_grad(const float* dy, Filters w, const Epilogue& e, float* dx, int threads) const {
    const Index padded = spread(panels * kPanel), size = c.batch * padded;
    const Index splits = most(1, least(4, filters / (8 * c.batch)));
    float* deltas = shared_scratch(Shared::kFilters, c.batch * filters);
    Index rows[kMostSamples + kRowStep] = {};
    for (Index n = 0; n < c.batch; ++n) {
      rows[n] = n * filters;
      for (Index o = 0; o < filters; ++o)
        deltas[rows[n] + o] = dy[rows[n] + o] * (w.scale ? w.scale[o] : 1);
    }
    float* partials = shared_scratch(Shared::kRows, splits * size);
    const int useful = filters * length > kItemFloats ? threads : 1;
    const Index pieces = pieces_for(splits, useful, panels);
    share(splits * pieces, useful, [&](Index item) {
      const Index split = item / pieces, piece = item % pieces;
      const Index begin = panels * piece / pieces, end = panels * (piece + 1) / pieces;
      const Index low = filters * split / splits, high = filters * (split + 1) / splits;
      for (Index o = low; o < high; o += kStreams) {
        for (Index panel = begin; panel < end; ++panel) {
          const Index count = least(kStreams, high - o), next = (o + kStreams) * length;
          // The next filters come in the order of their memory.
          for (Index k = 0; k < kStreams * kPanel && o + count < high; k += 16)
            prefetch(w.v, next + panel * kStreams * kPanel + k);
          store_products(
              {deltas + o, rows, nullptr, w.v + o * length + start_of(panel), length, count},
              {partials + split * size + panel * kPanel, c.batch, padded, o > low});
        }
      }
    });
    float* planar = has_filters_order ? dx : shared_scratch(Shared::kWindows, c.batch * length);
    for (Index n = 0; n < c.batch; ++n) {
      for (Index panel = 0; panel < panels; ++panel) {
        for (Index k = 0; k < kPanel; k += kLanes) {
          const float* first = partials + n * padded + panel * kPanel + k;
          Vec sum = load(first);
          for (Index split = 1; split < splits; ++split) sum += load(first + split * size);
          store(planar + n * length + start_of(panel) + k, sum);
        }
      }
    }
    if (planar != dx)
      change_layout(planar, c.batch, c.in_channels, images.pixels, false, dx, threads);
    finish_in_place(dx, images, c.batch, e, threads);
  }

  // Rows of one panel, `out.width` apart.
  static void store_products(const ScatteredProduct p, const Sums out) {
    each_tile(
        out.rows, DUDLEY_LAMBDA(auto rows, Index first) {
          constexpr int kRows = rows();
          Vec sums[kRows][2] = {};
          add_products({p.a, p.rows + first, p.steps, p.b, p.b_step, p.depth}, sums);
          float* target = out.values + first * out.width;
          DUDLEY_UNROLL for (int row = 0; row < kRows; ++row, target = opaque(target + out.width)) {
            if (first + row >= out.rows) break;
            DUDLEY_UNROLL for (int v = 0; v < 2; ++v) {
              const Vec before = out.accumulate ? load(target + v * kLanes) : Vec{};
              store(target + v * kLanes, before + sums[row][v]);
            }
          }
        });
  }

  // In one split.
  void weight_grad(const Pairs& pairs, Partials out, int threads) const {
    const Index samples = c.batch * pairs.count, step = spread(length);
    float* ordered = shared_scratch(Shared::kWindows, c.batch * length);
    float* xs = shared_scratch(Shared::kRows, samples * step);
    float* deltas = shared_scratch(Shared::kFilters, samples * filters);
    Index steps[kMostPairs * kMostSamples];
    for (Index n = 0; n < samples; ++n) {
      const Pair& pair = pairs.of[n / c.batch];
      if (n % c.batch == 0) copy_in_filters_order(pair.x, ordered, threads);
      __builtin_memcpy(xs + n * step, ordered + n % c.batch * length, length * sizeof(float));
      __builtin_memcpy(deltas + n * filters, pair.dy + n % c.batch * filters,
                       filters * sizeof(float));
      steps[n] = n * filters;
    }
    share_vectors(ceil_div(filters, kTileRows), kTileRows * length, threads, [&](Index item) {
      const Span some = part(item, kTileRows, filters);
      Index rows[kTileRows] = {};
      for (Index k = 0; k < some.count; ++k) rows[k] = some.first + k;
      for (Index panel = 0; panel < panels; ++panel) {
        store_products(
            {deltas, rows, steps, xs + start_of(panel), step, samples},
            {out.weight + some.first * length + start_of(panel), some.count, length, false});
      }
    });
    if (out.bias) clear(out.bias, filters);
    for (Index n = 0; n < c.batch * pairs.biased && out.bias; ++n) {
      const float scale = out.sample_scale && n < c.batch ? out.sample_scale[n] : 1;
      for (Index o = 0; o < filters; ++o) out.bias[o] += scale * deltas[n * filters + o];
    }
  }
};

}  // namespace
}  // namespace dudley::cpu

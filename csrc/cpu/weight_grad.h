// The weight gradient. An item of work sums some rows, for a slice of channels and a band of
// filters.
#pragma once

#include "packing.h"
#include "rows.h"

namespace dudley::cpu {
namespace {

template <class Scheme>
struct WeightGrad {
  static constexpr int kProducts = Rows<Scheme>::kProducts;

  const Rows<Scheme>& rows;
  const Conv& c = rows.c;
  const Index inputs = rows.inputs, outputs = rows.outputs, cells = rows.cells;
  const Index width = rows.slice_width(), height = least(outputs, kProducts > 1 ? 128 : 256);
  const Index slices = ceil_div(inputs, width), bands = ceil_div(outputs, height);
  const Index split_items = c.groups * slices * bands;
  Index splits = most(1, least(kMaxSplits / split_items, rows.all / 256));

  void operator()(const float* x, const float* images, Partials out, int threads) const {
    const Deltas dy = rows.shared_deltas(images, threads);
    const Index block = least(ceil_div(rows.all, splits), kProducts > 1 ? 64 : 128);
    const PlaneSize gathered(block, cells * width), absorbed(block, height);
    const Index sums_plane = spread(cells * width * kPanel), panel_size = kProducts * sums_plane;
    const Index sizes[] = {kProducts * gathered.plane,
                           dy.transformed ? 0 : kProducts * absorbed.plane,
                           ceil_div(height, kPanel) * panel_size,
                           round_up(cells * Scheme::kParts * width, kLanes) * kLanes};
    share(split_items * splits, threads, sizes, [&](Index item, float** buffers) {
      const Index channel = item % slices * width, filter = item / slices % bands * height;
      const Index group = item / slices / bands % c.groups, split = item / split_items;
      const Span slice{channel, least(width, inputs - channel)};
      const Span filters{group * outputs + filter, least(height, outputs - filter)};
      const Index begin = rows.all * split / splits, end = rows.all * (split + 1) / splits;
      const auto in = gathered.at(buffers[0]);
      float* sums = buffers[2];
      float* d_bias = out.bias && !channel ? out.bias + split * c.out_channels : nullptr;
      if (d_bias) __builtin_memset(d_bias + filters.first, 0, filters.count * sizeof(float));

      for (Index first = begin; first < end; first += block) {
        const Index count = least(block, end - first);
        rows.gather(x, first, count, {group * inputs + channel, slice.count}, in);
        const auto deltas = rows.deltas(dy, first, count, filters, absorbed.at(buffers[1]));
        for (int product = 0; product < kProducts; ++product) {
          const float* a = in.values + product * in.plane;
          const float* b = deltas.values + product * deltas.plane;
          for (Index k = 0; k < filters.count; k += kPanel) {
            float* target = sums + k / kPanel * panel_size + product * sums_plane;
            multiply({a, 1, in.stride, b + k, deltas.stride, target, kPanel, count, first > begin,
                      deltas.plane},
                     cells * slice.count, filters.count - k);
          }
          if (d_bias && product == Scheme::kSumProduct) {
            add_bias_grad(b, deltas.stride, first, count, out.sample_scale, filters, d_bias);
          }
        }
      }
      float* d_weight = out.weight + split * c.out_channels * inputs * cells * Scheme::kParts;
      for (Index k = 0; k < filters.count; k += kPanel) {
        const Span panel{filters.first + k, least(kPanel, filters.count - k)};
        unpack(rows.scheme, sums + k / kPanel * panel_size, sums_plane, panel, slice, buffers[3],
               d_weight);
      }
    });
  }

  void add_bias_grad(const float* totals, Index stride, Index first, Index count,
                     const float* sample_scale, Span filters, float* d_bias) const {
    for (Index row = 0, run; row < count; row += run) {
      const Index sample = (first + row) / rows.per_sample;
      run = least(count, (sample + 1) * rows.per_sample - first) - row;
      add_rows(totals + row * stride, stride, run, sample_scale ? sample_scale[sample] : 1,
               d_bias + filters.first, filters.count);
    }
  }
};

template <class Scheme>
WeightGrad(Rows<Scheme>) -> WeightGrad<Scheme>;

}  // namespace
}  // namespace dudley::cpu

// The input gradient. Rows overlap in dx, so an item of work owns whole samples of some channels.
#pragma once

#include "panels.h"

namespace dudley::cpu {
namespace {

template <class Scheme>
struct InputGrad {
  static constexpr int kProducts = Rows<Scheme>::kProducts;

  const Rows<Scheme>& rows;
  const Conv& c = rows.c;
  const Index inputs = rows.inputs, outputs = rows.outputs;
  const Index width = rows.slice_width(), slices = ceil_div(inputs, width);
  const Index slice_panels = ceil_div(rows.cells * width, kPanel);
  const Panels<Scheme> panels{outputs};
  const Index slice_size = slice_panels * panels.transformed_size;

  Span slice(Index index) const { return {index * width, least(width, inputs - index * width)}; }

  const float* transformed_filters(Filters w, int threads) const {
    float* out = shared_scratch(0, c.groups * slices * slice_size);
    const Index sizes[] = {slice_panels * panels.packed_size};
    share(c.groups * slices, threads, sizes, [&](Index item, float** buffers) {
      const Span channels = slice(item % slices);
      pack_by_channel(rows.scheme, w, {item / slices * outputs, outputs}, channels, buffers[0]);
      for (Index k = 0; k * kPanel < rows.cells * channels.count; ++k) {
        panels.transform(buffers[0] + k * panels.packed_size,
                         out + item * slice_size + k * panels.transformed_size);
      }
    });
    return out;
  }

  void operator()(const float* images, Filters w, const Epilogue& e, float* dx, int threads) const {
    const Deltas dy = rows.shared_deltas(images, threads);
    const Index widest = most(outputs, slice_panels * kPanel);
    const Index samples = most(1, rows.block(rows.all, widest) / rows.per_sample);
    const Index block = rows.block(samples * rows.per_sample, widest);
    const Index batches = ceil_div(c.batch, samples);
    const Index pieces = dy.transformed ? slices : pieces_for(c.groups * batches, threads, slices);
    const bool ahead = rows.all > block && c.groups * slices * slice_size <= kAheadFloats;
    const float* transformed = ahead ? transformed_filters(w, threads) : nullptr;

    const PlaneSize absorbed(block, outputs), summed(block, slice_panels * kPanel);
    const Index sizes[] = {dy.transformed || kProducts == 1 ? 0 : kProducts * absorbed.plane,
                           kProducts * summed.plane, slice_panels * panels.packed_size,
                           panels.line_size};
    share(c.groups * batches * pieces, threads, sizes, [&](Index item, float** buffers) {
      const Index piece = item % pieces, group = item / pieces / batches;
      const Index begin = item / pieces % batches * samples, end = least(c.batch, begin + samples);
      const Index low = slices * piece / pieces, high = slices * (piece + 1) / pieces;
      const Span filters{group * outputs, outputs};
      const Span owned{group * inputs + low * width, least(inputs, high * width) - low * width};
      const auto sums = summed.at(buffers[1]);
      const Scheme own = rows.scheme;  // a copy, which the stores cannot alias
      const bool finishes = own.scatter_finishes();
      const Epilogue fused = finishes ? e : Epilogue{};
      if (!finishes) {
        each_stretch(begin, end, owned, [&](Index at, Index length) {
          __builtin_memset(dx + at, 0, length * sizeof(float));
        });
      }
      for (Index first = begin * rows.per_sample; first < end * rows.per_sample; first += block) {
        const Index count = least(block, end * rows.per_sample - first);
        const auto in = kProducts == 1
                            ? pixel_rows(dy.values, c.out_channels).from(first, filters.first)
                            : rows.deltas(dy, first, count, filters, absorbed.at(buffers[0]));
        for (Index index = low; index < high; ++index) {
          const Index columns = rows.cells * slice(index).count;
          if (transformed) {
            const float* ready = transformed + (group * slices + index) * slice_size;
            panels.multiply_transformed(in, count, ready, columns, sums);
          } else {
            pack_by_channel(own, w, filters, slice(index), buffers[2]);
            for (Index k = 0; k < columns; k += kPanel) {
              const float* packed = buffers[2] + k / kPanel * panels.packed_size;
              panels.multiply_packed(in, count, packed, columns - k, buffers[3], sums.from(0, k));
            }
          }
          const Span channels{group * inputs + slice(index).first, slice(index).count};
          rows.each(first, count, [&](Index row, Site s) {
            own.scatter(sums.row(row), sums.plane, s, channels, fused, dx);
          });
        }
      }
      if (finishes || !e.activates) return;
      each_stretch(begin, end, owned,
                   [&](Index at, Index length) { activate_run(e, dx, dx, at, length); });
    });
  }

  // Calls visit(offset, length) for these channels of these samples of the input.
  template <class Visit>
  DUDLEY_INLINE void each_stretch(Index begin, Index end, Span channels, Visit visit) const {
    const Index size = c.height * c.width * c.in_channels;
    if (channels.count == c.in_channels) return visit(begin * size, (end - begin) * size);
    for (Index at = begin * size; at < end * size; at += c.in_channels) {
      visit(at + channels.first, channels.count);
    }
  }
};

template <class Scheme>
InputGrad(Rows<Scheme>) -> InputGrad<Scheme>;

}  // namespace
}  // namespace dudley::cpu

// The three passes of a conv, for any scheme: transform a block of rows, multiply, transform back.
//
// Each result is summed by one thread in an order that only the shape decides, so it repeats bit
// for bit with any number of threads.
#pragma once

#include "packing.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

template <class Scheme>
struct Passes {
  static constexpr int kSide = Scheme::kSide, kProducts = kSide * kSide, kParts = Scheme::kParts;

  const Scheme scheme;
  const Conv& c = scheme.c;
  const Index inputs = c.in_channels / c.groups, outputs = c.out_channels / c.groups;
  const Index cells = scheme.cells(), sample_rows = scheme.rows_h() * scheme.rows_w();
  const Index all_rows = c.batch * sample_rows;

  // Enough rows to repay packing the filters for them, and where they are short, what L2 holds.
  Index block_rows(Index rows, Index width) const {
    const Index wanted = kSide > 1 ? 64 : least(256, most(128, (1 << 16) / width));
    return ceil_div(rows, ceil_div(rows, wanted));
  }

  // The gradients take this many input channels at a time.
  Index channel_block() const { return least(inputs, round_up(ceil_div(64, cells), 16)); }

  // Calls visit(index in the block, site).
  template <class Visit>
  DUDLEY_INLINE void each_row(Index first, Index count, Visit visit) const {
    const Index height = scheme.rows_h(), width = scheme.rows_w();
    Site s{first / sample_rows, first / width % height, first % width};
    for (Index row = 0; row < count; ++row) {
      visit(row, s);
      if (++s.x < width) continue;
      s.x = 0;
      if (++s.y == height) s.y = 0, ++s.sample;
    }
  }

  // Every product of `rows` rows with one packed panel.
  static void multiply_all(Product p, Index a_plane, Index c_plane, Index rows, Index columns,
                           float* expanded) {
    const float* packed = p.b;
    for (int line = 0; line < kSide; ++line) {
      p.b = Scheme::expand(packed, p.depth, line, expanded);
      for (int j = 0; j < kSide; ++j) {
        multiply(p, rows, columns);
        p.a += a_plane, p.b += spread(p.depth * kPanel), p.c += c_plane;
      }
    }
  }

  void forward(const float* x, Filters w, const Epilogue& epilogue, float* y, int threads) const {
    const Index depth = cells * inputs, block = block_rows(all_rows, depth);
    const Index blocks = ceil_div(all_rows, block), panels = ceil_div(outputs, kPanel);
    const Index pieces = pieces_for(c.groups * blocks, threads, panels);
    const Index stride = spread(depth + kLanes), plane = spread(block * stride);
    // A band of panels is emitted at once, because long writes are faster.
    const Index band = least(panels, (kSide > 1 ? 32 : 128) / kPanel);
    const Index sums_stride = band * kPanel, sums_plane = spread(block * sums_stride);
    const Index panel_size = spread(depth * kPanel);
    const Index sizes[] = {kProducts * plane, kProducts * sums_plane, kParts * panel_size,
                           (kSide > 1) * kSide * panel_size, 2 * cells * kParts};
    share(c.groups * blocks * pieces, threads, sizes, [&](Index item, float** buffers) {
      float *rows = buffers[0], *sums = buffers[1], *packed = buffers[2];
      const Index piece = item % pieces, group = item / pieces / blocks;
      const Index first = item / pieces % blocks * block, count = least(block, all_rows - first);
      const FilterWalk<Scheme> walk(scheme, inputs, panel_size, buffers[4]);
      const Scheme own = scheme;  // copies, which the stores cannot alias
      const Epilogue e = epilogue;
      each_row(first, count, [&](Index row, Site s) {
        own.gather(x, s, {group * inputs, inputs}, rows + row * stride, plane);
      });
      const Index high = least(outputs, panels * (piece + 1) / pieces * kPanel);
      for (Index low = panels * piece / pieces * kPanel; low < high; low += sums_stride) {
        const Span filters{group * outputs + low, least(sums_stride, high - low)};
        for (Index k = 0; k < filters.count; k += kPanel) {
          const Span panel{filters.first + k, least(kPanel, filters.count - k)};
          pack_by_filter(walk, w, panel, packed);
          multiply_all({rows, stride, 1, packed, kPanel, sums + k, sums_stride, depth, false},
                       plane, sums_plane, count, panel.count, buffers[3]);
        }
        each_row(first, count, [&](Index row, Site s) {
          own.emit(sums + row * sums_stride, sums_plane, s, filters, e, y);
        });
      }
    });
  }

  // Rows overlap in dx, so a thread owns whole samples of some channels.
  void input_grad(const float* dy, Filters w, const Epilogue& e, float* dx, int threads) const {
    const Index width = channel_block(), slices = ceil_div(inputs, width);
    const Index panels = ceil_div(cells * width, kPanel), widest = most(outputs, panels * kPanel);
    const Index samples = most(1, block_rows(all_rows, widest) / sample_rows);
    const Index block = block_rows(samples * sample_rows, widest);
    const Index batches = ceil_div(c.batch, samples);
    const Index pieces = pieces_for(c.groups * batches, threads, slices);
    const Index stride = spread(outputs), plane = spread(block * stride);
    const Index sums_stride = spread(panels * kPanel + kLanes);
    const Index sums_plane = spread(block * sums_stride), panel_size = spread(outputs * kPanel);
    const Index sizes[] = {kProducts * plane, kProducts * sums_plane, panels * kParts * panel_size,
                           (kSide > 1) * kSide * panel_size};
    share(c.groups * batches * pieces, threads, sizes, [&](Index item, float** buffers) {
      float *rows = buffers[0], *sums = buffers[1], *packed = buffers[2];
      const Index piece = item % pieces, group = item / pieces / batches;
      const Index begin = item / pieces % batches * samples, end = least(c.batch, begin + samples);
      const Index low = slices * piece / pieces * width;
      const Index high = least(inputs, slices * (piece + 1) / pieces * width);
      const Span filters{group * outputs, outputs}, owned{group * inputs + low, high - low};
      const Scheme own = scheme;
      each_stretch(begin, end, owned, [&](Index at, Index length) {
        __builtin_memset(dx + at, 0, length * sizeof(float));
      });
      for (Index first = begin * sample_rows; first < end * sample_rows; first += block) {
        const Index count = least(block, end * sample_rows - first);
        each_row(first, count, [&](Index row, Site s) {
          own.absorb(dy, s, filters, rows + row * stride, plane);
        });
        for (Index channel = low; channel < high; channel += width) {
          const Span slice{channel, least(width, inputs - channel)};
          pack_by_channel(own, w, filters, slice, packed);
          for (Index column = 0; column < cells * slice.count; column += kPanel) {
            const float* panel = packed + column / kPanel * kParts * panel_size;
            multiply_all(
                {rows, stride, 1, panel, kPanel, sums + column, sums_stride, outputs, false}, plane,
                sums_plane, count, kPanel, buffers[3]);
          }
          const Span channels{group * inputs + channel, slice.count};
          each_row(first, count, [&](Index row, Site s) {
            own.scatter(sums + row * sums_stride, sums_plane, s, channels, dx);
          });
        }
      }
      if (!e.activates) return;
      each_stretch(begin, end, owned, [&, e](Index at, Index length) {
        for (Index k = 0; k < length; k += kLanes) {
          activate(e, load(dx + at + k, length - k), dx, at + k, length - k);
        }
      });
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

  // An item of the weight gradient sums some rows for a block of channels and of filters.
  Index filter_block() const { return least(outputs, kSide > 1 ? 128 : 256); }
  Index weight_blocks() const {
    return c.groups * ceil_div(inputs, channel_block()) * ceil_div(outputs, filter_block());
  }
  Index splits() const { return most(1, least(16 / weight_blocks(), all_rows / 256)); }

  void weight_grad(const float* x, const float* dy, float* partials, int threads) const {
    const Index width = channel_block(), height = filter_block(), parts = splits();
    const Index slices = ceil_div(inputs, width), bands = ceil_div(outputs, height);
    const Index block = least(ceil_div(all_rows, parts), kSide > 1 ? 64 : 128);
    const Index stride = spread(cells * width + kLanes), plane = spread(block * stride);
    const Index dy_stride = spread(height), dy_plane = spread(block * dy_stride);
    const Index sums_plane = spread(cells * width * kPanel), panel_size = kProducts * sums_plane;
    const Index sizes[] = {kProducts * plane, kProducts * dy_plane,
                           ceil_div(height, kPanel) * panel_size,
                           round_up(cells * kParts * width, kLanes) * kLanes};
    share(weight_blocks() * parts, threads, sizes, [&](Index item, float** buffers) {
      float *rows = buffers[0], *dy_rows = buffers[1], *sums = buffers[2];
      const Index channel = item % slices * width, filter = item / slices % bands * height;
      const Index group = item / slices / bands % c.groups, split = item / weight_blocks();
      const Span slice{channel, least(width, inputs - channel)};
      const Span filters{group * outputs + filter, least(height, outputs - filter)};
      const Index begin = all_rows * split / parts, end = all_rows * (split + 1) / parts;
      const Scheme own = scheme;
      for (Index first = begin; first < end; first += block) {
        const Index count = least(block, end - first);
        each_row(first, count, [&](Index row, Site s) {
          own.gather(x, s, {group * inputs + channel, slice.count}, rows + row * stride, plane);
          own.absorb(dy, s, filters, dy_rows + row * dy_stride, dy_plane);
        });
        for (int product = 0; product < kProducts; ++product) {
          for (Index k = 0; k < filters.count; k += kPanel) {
            float* target = sums + k / kPanel * panel_size + product * sums_plane;
            multiply({rows + product * plane, 1, stride, dy_rows + product * dy_plane + k,
                      dy_stride, target, kPanel, count, first > begin},
                     cells * slice.count, filters.count - k);
          }
        }
      }
      float* d_weight = partials + split * c.out_channels * inputs * cells * kParts;
      for (Index k = 0; k < filters.count; k += kPanel) {
        const Span panel{filters.first + k, least(kPanel, filters.count - k)};
        unpack(own, sums + k / kPanel * panel_size, sums_plane, panel, slice, buffers[3], d_weight);
      }
    });
  }
};

}  // namespace
}  // namespace dudley::cpu

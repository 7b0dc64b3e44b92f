// The three passes of a layer whose input has a few channels, as an image does.
//
// Such a layer's products are so short that copying windows into rows would cost as much again.
// These read a canvas in place, and finish each tile of sums while it is still in registers.
#pragma once

#include "canvas.h"
#include "epilogue.h"
#include "gemm.h"
#include "planes.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

struct Thin {
  const Canvas canvas;
  const Conv& c = canvas.c;
  const Index filters = c.out_channels, taps = c.in_channels * c.kernel_h * c.kernel_w;
  const Index padded_filters = round_up(filters, kPanel);
  const Index items = c.batch * canvas.pieces, sample_pixels = c.out_height * c.out_width;
  const Index splits = least(kMaxSplits, items);

  const Images wide{1, sample_pixels, filters, output_of(c).planar};  // y or dy, as one line

  static constexpr Index kMaxTaps = 256;
  static constexpr Index kBlock = 192;  // pixels, whose results or deltas stay in the nearest cache

  static bool suits(const Conv& c) {
    return c.groups == 1 && c.in_channels < 8 && c.out_channels >= 8 &&
           c.in_channels * c.kernel_h * c.kernel_w <= kMaxTaps && c.dilation_h == 1 &&
           c.dilation_w == 1 && c.stride_h <= c.kernel_h && c.stride_w <= c.kernel_w &&
           c.out_height * c.out_width >= 16 && Canvas{c}.pitch <= 2 * c.out_width;
  }

  // Where each tap lies in a canvas, in the filter's own order. The spare ones fill the last tile.
  struct Places {
    Index of[kMaxTaps + kTileRows] = {};
  };

  Places places() const {
    Places places;
    for (Index tap = 0; tap < taps; ++tap) {
      const Index line = tap / c.kernel_w;
      places.of[tap] = canvas.place(line / c.kernel_h, line % c.kernel_h, tap % c.kernel_w);
    }
    return places;
  }

  // Lists where a piece's output pixels lie in its canvas, and returns their range in the sample.
  Span list_pixels(Canvas::Piece p, Index* positions) const {
    const Index first = canvas.pixel(p.first), count = canvas.pixel(p.end) - first;
    const Index width = c.out_width, gap = canvas.pitch - width;
    Index column = first % width, position = first / width * canvas.pitch + column - p.first;
    for (Index k = 0; k < count; ++k) {
      positions[k] = position++;
      if (++column == width) column = 0, position += gap;
    }
    for (Index k = 0; k < kTileRows; ++k) positions[count + k] = 0;
    return {first, count};
  }

  Index list_size() const { return 2 * (canvas.piece_length + kTileRows); }

  // A weight is a planar image, with taps for pixels and filters for channels.
  Images weight_as_image() const { return {1, taps, filters, true}; }
  Region whole_weight() const { return {0, {0, 1}, {0, taps}, {0, filters}}; }

  // As [tap][padded filter].
  const float* scaled_filters(Filters w) const {
    float* scaled = shared_scratch(Shared::kFilters, taps * padded_filters);
    clear(scaled, taps * padded_filters);
    read_inside(w.v, weight_as_image(), whole_weight(), {scaled, 0, padded_filters});
    for (Index o = 0; o < filters && w.scale; o += kLanes) {
      const Vec scale = load(w.scale + o, filters - o);
      for (Index at = o; at < taps * padded_filters; at += padded_filters)
        store(scaled + at, load(scaled + at) * scale);
    }
    return scaled;
  }

  void forward(const float* x, Filters w, const Epilogue& e, float* y, int threads) const {
    const Places tap_places = places();
    const float* weights = scaled_filters(w);
    if (mixes_planes(c)) {
      return PlaneMix{input_of(c), output_of(c), weights, padded_filters, 1}(x, c.batch, e, y,
                                                                             threads);
    }
    const Index sizes[] = {canvas.size, list_size(), wide.planar ? kBlock * kPanel : 0};
    share(items, threads, sizes, [&](Index item, float** buffers) {
      const auto piece = canvas.piece(item);
      Index* positions = reinterpret_cast<Index*>(buffers[1]);
      const Span pixels = list_pixels(piece, positions);
      canvas.read(x, piece, buffers[0]);
      const ScatteredProduct all{buffers[0], positions,      tap_places.of,
                                 weights,    padded_filters, taps};
      if (!wide.planar) {
        return multiply(all, pixels.count, {0, filters}, e, piece.sample, y,
                        wide.at(piece.sample, 0, pixels.first, 0), filters);
      }
      const Epilogue bias{e.bias, e.sample_scale, false, 0, nullptr, nullptr, nullptr, nullptr};
      Epilogue gate = e;
      gate.bias = nullptr;
      for (Index o = 0; o < filters; o += kPanel) {
        for (Index first = 0; first < pixels.count; first += kBlock) {
          const Region r{piece.sample,
                         {0, 1},
                         {pixels.first + first, least(kBlock, pixels.count - first)},
                         {o, least(kPanel, filters - o)}};
          ScatteredProduct some = all;
          some.rows += first;
          multiply(some, r.columns.count, r.channels, bias, piece.sample, buffers[2], -o, kPanel);
          write_planar({buffers[2], 0, kPanel}, gate, y, wide, r);
        }
      }
    });
  }

  // Filter o of row k goes to out[start + k * width + o].
  static void multiply(const ScatteredProduct p, Index rows, Span channels, const Epilogue e,
                       Index sample, float* out, Index start, Index width) {
    const auto tile = DUDLEY_LAMBDA(auto gate, Index first, Index o, Index columns) {
      Vec sums[kTileRows][2];
      DUDLEY_UNROLL for (int v = 0; v < 2; ++v) {
        const Index k = v * kLanes;
        const Vec bias = k < columns ? bias_of(e, sample, o + k, columns - k) : Vec{};
        DUDLEY_UNROLL for (int row = 0; row < kTileRows; ++row) sums[row][v] = bias;
      }
      add_products({p.a, p.rows + first, p.steps, p.b + o, p.b_step, p.depth}, sums);
      Index at = start + first * width + o;
      DUDLEY_UNROLL for (int row = 0; row < kTileRows; ++row, at = opaque(at + width)) {
        if (first + row >= rows) break;
        prepare_store(gate, e, out, at + 4 * kTileRows * width);
        DUDLEY_UNROLL for (int k = 0; k < kPanel; k += kLanes) {
          if (columns > k) activate(gate, e, sums[row][k / kLanes], out, at + k, columns - k);
        }
      }
    };
    with_gate(
        e, DUDLEY_LAMBDA(auto gate) {
          for (Index first = 0, o; first < rows; first += kTileRows) {
            for (o = channels.first; o + kPanel <= channels.end(); o += kPanel)
              tile(gate, first, o, kPanel);
            if (o < channels.end()) tile(gate, first, o, channels.end() - o);
          }
        });
  }

  // Some positions' deltas as [filter][kPanel], with zeros where no output pixel lies. `real` gets
  // a mask of the rest.
  void transpose_deltas(const float* dy, Index sample, Index position, float* panel,
                        std::int32_t* real) const {
    Index line = position / canvas.pitch, column = position % canvas.pitch;
    if (wide.planar) return copy_deltas(dy, sample, line, column, panel, real);
    for (Index half = 0; half < kPanel; half += kLanes) {
      Index sources[kLanes];
      DUDLEY_UNROLL for (Index& source : sources) {
        const bool inside = line < c.out_height && column < c.out_width;
        source = inside ? (sample * sample_pixels + line * c.out_width + column) * filters : -1;
        *real++ = -inside;
        if (++column == canvas.pitch) column = 0, ++line;
      }
      for (Index o = 0; o < filters; o += kLanes) {
        Vec block[kLanes];
        DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k) {
          prefetch(dy, sources[k] + o + 2 * kPanel * filters);
          block[k] = sources[k] < 0 ? Vec{} : load(dy + sources[k] + o, filters - o);
        }
        transpose(block);
        DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k) {
          store(panel + (o + k) * kPanel + half, block[k]);
        }
      }
    }
  }

  // The same from planar deltas, whose lines need only be copied. Others keep what they held.
  void copy_deltas(const float* dy, Index sample, Index line, Index column, float* panel,
                   std::int32_t* real) const {
    __builtin_memset(real, 0, kPanel * sizeof *real);
    for (Index k = 0; k < kPanel && line < c.out_height;
         k += canvas.pitch - column, column = 0, ++line) {
      const Index count = least(kPanel - k, c.out_width - column), step = sample_pixels;
      for (Index lane = k; lane < k + count; ++lane) real[lane] = -1;
      for (Index at = 0; at < count; at += kLanes) {
        const float* from = dy + wide.at(sample, 0, line * c.out_width + column + at, 0);
        for (Index o = 0, end = filters; o < end; ++o) {
          prefetch(from, o * step + 2 * kPanel);
          store(panel + o * kPanel + k + at, load(from + o * step, count - at), count - at);
        }
      }
    }
  }

  // The lanes run along the pixels, so none is idle, however few the channels. It has no epilogue.
  void input_grad(const float* dy, Filters w, float* dx, int threads) const {
    const float* weights = scaled_filters(w);
    if (mixes_planes(c)) {
      return PlaneMix{output_of(c), input_of(c), weights, 1, padded_filters}(dy, c.batch, {}, dx,
                                                                             threads);
    }
    // Last tap first, so that each pixel is summed in one order, wherever the panels end. The
    // planes take turns, because sums that overlap in the canvas stall.
    Places tap_places, tap_rows;
    for (Index k = 0, down = canvas.halo_h; down >= 0; --down) {
      for (Index across = canvas.halo_w; across >= 0; --across) {
        for (Index channel = 0; channel < c.in_channels; ++channel) {
          for (Index i = down * c.stride_h; i < least(c.kernel_h, (down + 1) * c.stride_h); ++i) {
            const Index end = least(c.kernel_w, (across + 1) * c.stride_w);
            for (Index j = across * c.stride_w; j < end; ++j, ++k) {
              tap_places.of[k] = canvas.place(channel, i, j);
              tap_rows.of[k] = ((channel * c.kernel_h + i) * c.kernel_w + j) * padded_filters;
            }
          }
        }
      }
    }
    const Index sizes[] = {canvas.size, padded_filters * kPanel};
    share(items, threads, sizes, [&](Index item, float** buffers) {
      const auto piece = canvas.piece(item);
      float *sheet = buffers[0], *panel = buffers[1];
      clear(sheet, canvas.size), clear(panel, padded_filters * kPanel);
      // The pixels just before a piece reach into it.
      const Index start = most(0, piece.first - canvas.reach);
      const Index end = least(piece.end, c.out_height * canvas.pitch);
      for (Index position = start; position < end; position += kPanel) {
        std::int32_t lanes[kPanel];
        transpose_deltas(dy, piece.sample, position, panel, lanes);
        Ints real[2];  // the others' zeros give NaN with an infinite weight
        __builtin_memcpy(real, lanes, sizeof real);
        each_tile(
            taps, DUDLEY_LAMBDA(auto rows, Index first) {
              constexpr int kRows = rows();
              Vec sums[kRows][2] = {};
              add_products({weights, tap_rows.of + first, nullptr, panel, kPanel, filters}, sums);
              DUDLEY_UNROLL for (int row = 0; row < kRows; ++row) {
                if (first + row >= taps) break;
                float* target = sheet + tap_places.of[first + row] + position - start;
                store(target, load(target) + Vec(Ints(sums[row][0]) & real[0]));
                store(target + kLanes, load(target + kLanes) + Vec(Ints(sums[row][1]) & real[1]));
              }
            });
      }
      canvas.write(sheet + piece.first - start, piece, dx);
    });
  }

  void weight_grad(const float* x, const float* dy, Partials out, int threads) const {
    const Places tap_places = places();
    const Index total_size = round_up(taps, kTileRows) * padded_filters;
    const Index sizes[] = {canvas.size, list_size(), total_size, kBlock * kPanel};
    share(splits, threads, sizes, [&](Index split, float** buffers) {
      Index* positions = reinterpret_cast<Index*>(buffers[1]);
      float *totals = buffers[2], *d_bias = out.bias ? out.bias + split * filters : nullptr;
      __builtin_memset(totals, 0, total_size * sizeof(float));
      if (d_bias) __builtin_memset(d_bias, 0, filters * sizeof(float));
      for (Index item = items * split / splits; item < items * (split + 1) / splits; ++item) {
        const auto piece = canvas.piece(item);
        const Span pixels = list_pixels(piece, positions);
        canvas.read(x, piece, buffers[0]);
        const float scale = out.sample_scale ? out.sample_scale[piece.sample] : 1;
        for (Index first = 0; first < pixels.count; first += kBlock) {
          const Index count = least(kBlock, pixels.count - first);
          for (Index o = 0; o < filters; o += kPanel) {
            const Region r{piece.sample,
                           {0, 1},
                           {pixels.first + first, count},
                           {o, least(kPanel, filters - o)}};
            const bool in_place = !wide.planar && r.channels.count == kPanel;
            const Sheet deltas =
                in_place ? Sheet{const_cast<float*>(dy) + wide.at(r.sample, 0, r.columns.first, o),
                                 0, filters}
                         : Sheet{buffers[3], 0, kPanel};
            if (r.channels.count <= kLanes) clear(buffers[3], count * kPanel);
            if (!in_place) read_inside(dy, wide, r, deltas);
            each_tile(
                taps, DUDLEY_LAMBDA(auto rows, Index tap) {
                  constexpr int kRows = rows();
                  Vec sums[kRows][2] = {};
                  add_products({buffers[0], tap_places.of + tap, positions + first, deltas.values,
                                deltas.across, count, in_place * kBlock * filters},
                               sums);
                  DUDLEY_UNROLL for (int k = 0; k < 2 * kRows; ++k) {
                    float* target = totals + (tap + k / 2) * padded_filters + o + k % 2 * kLanes;
                    store(target, load(target) + sums[k / 2][k % 2]);
                  }
                });
            if (d_bias) add_pixels(deltas, 1, count, r.channels.count, scale, d_bias + o);
          }
        }
      }
      write_planar({totals, 0, padded_filters}, {}, out.weight + split * filters * taps,
                   weight_as_image(), whole_weight());
    });
  }
};

}  // namespace
}  // namespace dudley::cpu

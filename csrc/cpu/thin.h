// The three passes of a layer whose input has a few channels, as an image does.
//
// Such a layer's products are so short that copying windows into rows would cost as much again.
// These read a canvas in place, and finish each tile of sums while it is still in registers.
#pragma once

#include "canvas.h"
#include "epilogue.h"
#include "gemm.h"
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

  static constexpr Index kMaxTaps = 256;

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

  // Lists where a piece's output pixels lie in its canvas, and returns their range in the batch.
  Span list_pixels(Canvas::Piece p, Index* positions) const {
    const Index first = canvas.pixel(p.first), count = canvas.pixel(p.end) - first;
    const Index width = c.out_width, gap = canvas.pitch - width;
    Index column = first % width, position = first / width * canvas.pitch + column - p.first;
    for (Index k = 0; k < count; ++k) {
      positions[k] = position++;
      if (++column == width) column = 0, position += gap;
    }
    for (Index k = 0; k < kTileRows; ++k) positions[count + k] = 0;
    return {p.sample * sample_pixels + first, count};
  }

  Index list_size() const { return 2 * (canvas.piece_length + kTileRows); }

  // As [tap][padded filter].
  const float* scaled_filters(Filters w) const {
    float* scaled = shared_scratch(0, taps * padded_filters);
    __builtin_memset(scaled, 0, taps * padded_filters * sizeof(float));
    for (Index o = 0; o < filters; ++o) {
      const float scale = w.scale ? w.scale[o] : 1;
      for (Index tap = 0; tap < taps; ++tap)
        scaled[tap * padded_filters + o] = w.v[o * taps + tap] * scale;
    }
    return scaled;
  }

  void forward(const float* x, Filters w, const Epilogue& epilogue, float* y, int threads) const {
    const Places tap_places = places();
    const float* weights = scaled_filters(w);
    const Index sizes[] = {canvas.size, list_size()};
    share(items, threads, sizes, [&](Index item, float** buffers) {
      const auto piece = canvas.piece(item);
      Index* positions = reinterpret_cast<Index*>(buffers[1]);
      const Span pixels = list_pixels(piece, positions);
      canvas.read(x, piece, buffers[0]);
      const Epilogue e = epilogue;  // copies, which the stores cannot alias
      const Index width = filters, padded = padded_filters, depth = taps;
      const float* image = buffers[0];
      const auto tile = DUDLEY_LAMBDA(auto gate, Index first, Index o, Index columns) {
        Vec sums[kTileRows][2];
        DUDLEY_UNROLL for (int v = 0; v < 2; ++v) {
          const Index k = v * kLanes;
          const Vec bias = k < columns ? bias_of(e, piece.sample, o + k, columns - k) : Vec{};
          DUDLEY_UNROLL for (int row = 0; row < kTileRows; ++row) sums[row][v] = bias;
        }
        add_products({image, positions + first, tap_places.of, weights + o, padded, depth}, sums);
        Index at = (pixels.first + first) * width + o;
        DUDLEY_UNROLL for (int row = 0; row < kTileRows; ++row, at = opaque(at + width)) {
          if (first + row >= pixels.count) break;
          prepare_store(gate, e, y, at + 4 * kTileRows * width);
          DUDLEY_UNROLL for (int k = 0; k < kPanel; k += kLanes) {
            if (columns - k >= kLanes) {
              activate(gate, e, sums[row][k / kLanes], y, at + k, kLanes);
            } else if (columns > k) {
              activate(LaneByLane{}, e, sums[row][k / kLanes], y, at + k, columns - k);
            }
          }
        }
      };
      with_gate(
          e, DUDLEY_LAMBDA(auto gate) {
            for (Index first = 0, o; first < pixels.count; first += kTileRows) {
              for (o = 0; o + kPanel <= width; o += kPanel) tile(gate, first, o, kPanel);
              if (o < width) tile(gate, first, o, width - o);
            }
          });
    });
  }

  // Some positions' deltas as [filter][kPanel], with zeros where no output pixel lies. `real` gets
  // a mask of the rest.
  void transpose_deltas(const float* dy, Index sample, Index position, float* panel,
                        std::int32_t* real) const {
    Index line = position / canvas.pitch, column = position % canvas.pitch;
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

  // The lanes run along the pixels, so none is idle, however few the channels. It has no epilogue.
  void input_grad(const float* dy, Filters w, float* dx, int threads) const {
    const float* weights = scaled_filters(w);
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
      __builtin_memset(sheet, 0, canvas.size * sizeof(float));
      // The pixels just before a piece reach into it.
      const Index start = most(0, piece.first - canvas.reach);
      const Index end = least(piece.end, c.out_height * canvas.pitch);
      for (Index position = start; position < end; position += kPanel) {
        std::int32_t lanes[kPanel];
        transpose_deltas(dy, piece.sample, position, panel, lanes);
        Ints real[2];  // the others' zeros give NaN with an infinite weight
        __builtin_memcpy(real, lanes, sizeof real);
        for (Index first = 0; first < taps; first += kTileRows) {
          Vec sums[kTileRows][2] = {};
          add_products({weights, tap_rows.of + first, nullptr, panel, kPanel, filters}, sums);
          DUDLEY_UNROLL for (int row = 0; row < kTileRows; ++row) {
            if (first + row >= taps) break;
            float* target = sheet + tap_places.of[first + row] + position - start;
            store(target, load(target) + Vec(Ints(sums[row][0]) & real[0]));
            store(target + kLanes, load(target + kLanes) + Vec(Ints(sums[row][1]) & real[1]));
          }
        }
      }
      canvas.write(sheet + piece.first - start, piece, dx);
    });
  }

  void weight_grad(const float* x, const float* dy, Partials out, int threads) const {
    constexpr Index kBlock = 128;  // pixels, whose deltas stay in the nearest cache
    const Places tap_places = places();
    const Index dy_size = c.batch * sample_pixels * filters;
    const Index total_size = round_up(taps, kTileRows) * padded_filters;
    const Index sizes[] = {canvas.size, list_size(), total_size, kBlock * filters + kPanel};
    share(splits, threads, sizes, [&](Index split, float** buffers) {
      Index* positions = reinterpret_cast<Index*>(buffers[1]);
      float *totals = buffers[2], *d_bias = out.bias ? out.bias + split * filters : nullptr;
      __builtin_memset(totals, 0, total_size * sizeof(float));
      if (d_bias) __builtin_memset(d_bias, 0, filters * sizeof(float));
      for (Index item = items * split / splits; item < items * (split + 1) / splits; ++item) {
        const auto piece = canvas.piece(item);
        const Span pixels = list_pixels(piece, positions);
        canvas.read(x, piece, buffers[0]);
        for (Index first = 0; first < pixels.count; first += kBlock) {
          const Index count = least(kBlock, pixels.count - first);
          const float* deltas = dy + (pixels.first + first) * filters;
          if ((pixels.first + first + count) * filters + padded_filters - filters > dy_size) {
            // A ragged panel is read on into the next pixel, which the last one lacks.
            __builtin_memset(buffers[3], 0, sizes[3] * sizeof(float));
            __builtin_memcpy(buffers[3], deltas, count * filters * sizeof(float));
            deltas = buffers[3];
          }
          for (Index o = 0; o < filters; o += kPanel) {
            for (Index tap = 0; tap < taps; tap += kTileRows) {
              Vec sums[kTileRows][2] = {};
              add_products({buffers[0], tap_places.of + tap, positions + first, deltas + o, filters,
                            count, kBlock * filters},
                           sums);
              DUDLEY_UNROLL for (int k = 0; k < 2 * kTileRows; ++k) {
                float* target = totals + (tap + k / 2) * padded_filters + o + k % 2 * kLanes;
                store(target, load(target) + sums[k / 2][k % 2]);
              }
            }
          }
          const float scale = out.sample_scale ? out.sample_scale[piece.sample] : 1;
          if (d_bias) add_rows(deltas, filters, count, scale, d_bias, filters);
        }
      }
      float* d_weight = out.weight + split * filters * taps;
      for (Index o = 0; o < filters; ++o) {
        for (Index tap = 0; tap < taps; ++tap) *d_weight++ = totals[tap * padded_filters + o];
      }
    });
  }
};

}  // namespace
}  // namespace dudley::cpu

// A conv of any geometry as one matrix product, with a row for each output pixel.
//
// A scheme, this or Winograd's, turns images into rows and back. Each step has its adjoint:
//
//   gather   x to rows of (cell, channel)       scatter  rows added to dx
//   emit     rows of channels to y              absorb   dy to rows
//   expand   packed filters to panels           fold     summed panels to filters
//
// Here a cell is a tap of the filter. Rows may be written up to a vector past their end.
#pragma once

#include "epilogue.h"
#include "gemm.h"

namespace dudley::cpu {
namespace {

struct DirectSums;

// A row's place: its sample, and its pixel or tile.
struct Site {
  Index sample, y, x;
};

struct CellAndPart {
  Index cell;
  int part;
};

struct Direct {
  static constexpr int kSide = 1;        // there are kSide^2 products
  static constexpr int kParts = 1;       // taps that share a cell
  static constexpr int kSumProduct = 0;  // whose deltas are the sums of their rows' pixels
  const Conv c;

  Index rows_h() const { return c.out_height; }
  Index rows_w() const { return c.out_width; }
  Index cells() const { return c.kernel_h * c.kernel_w; }
  Index tap(Index cell, int) const { return cell; }
  static CellAndPart cell_and_part(Index tap) { return {tap, 0}; }

  // Calls inside(offset in the row, offset in the image, length) for the cells of a window that
  // lies well inside the image, and otherwise edge(the same), with -1 for padding.
  template <class Inside, class Edge>
  DUDLEY_INLINE void each_run(Site s, Span channels, Inside inside, Edge edge) const {
    const Index top = s.y * c.stride_h - c.pad_h, left = s.x * c.stride_w - c.pad_w;
    const Index down = c.dilation_h * c.width * c.in_channels,
                across = c.dilation_w * c.in_channels;
    Index line = ((s.sample * c.height + top) * c.width + left) * c.in_channels + channels.first;
    const Index last = line + (c.kernel_h - 1) * down + (c.kernel_w - 1) * across;
    if (top >= 0 && left >= 0 && top + (c.kernel_h - 1) * c.dilation_h < c.height &&
        left + (c.kernel_w - 1) * c.dilation_w < c.width &&
        last + channels.count + kLanes <= input_size()) {
      // A line of the window is one run where its pixels adjoin.
      const bool adjoin = across == channels.count;
      const Index runs = adjoin ? 1 : c.kernel_w,
                  length = (adjoin ? c.kernel_w : 1) * channels.count;
      for (Index i = 0, column = 0; i < c.kernel_h; ++i, line += down) {
        for (Index j = 0; j < runs; ++j, column += length)
          inside(column, line + j * across, length);
      }
      return;
    }
    for (Index i = 0, column = 0; i < c.kernel_h; ++i, line += down) {
      for (Index j = 0; j < c.kernel_w; ++j, column += channels.count) {
        const Index y = top + i * c.dilation_h, x = left + j * c.dilation_w;
        const bool padding = y < 0 || y >= c.height || x < 0 || x >= c.width;
        edge(column, padding ? -1 : line + j * across, channels.count);
      }
    }
  }

  Index input_size() const { return c.batch * c.height * c.width * c.in_channels; }

  DUDLEY_INLINE void gather(const float* x, Site s, Span channels, float* row, Index) const {
    each_run(
        s, channels,
        DUDLEY_LAMBDA(Index column, Index at, Index length) {
          store(row + column, load(x + at));
          for (Index k = kLanes; k < length; k += kLanes) store(row + column + k, load(x + at + k));
        },
        DUDLEY_LAMBDA(Index column, Index at, Index length) {
          for (Index k = 0; k < length; k += kLanes) {
            store(row + column + k, at < 0 ? Vec{} : load(x + at + k, input_size() - at - k));
          }
        });
  }

  // Whether `scatter` needs no zeros to start from, and can apply an epilogue.
  bool scatter_finishes() const { return is_pointwise(); }

  // Then the input's pixels are its rows.
  bool is_pointwise() const {
    return cells() == 1 && c.stride_h == 1 && c.stride_w == 1 && c.pad_h == 0 && c.pad_w == 0;
  }

  DUDLEY_INLINE void scatter(const float* row, Index, Site s, Span channels, const Epilogue& e,
                             float* dx) const {
    if (is_pointwise()) {
      const Index start = ((s.sample * c.height + s.y) * c.width + s.x) * c.in_channels;
      return each_gated_vector(
          e, channels.count, DUDLEY_LAMBDA(auto gate, Index k, Index count) {
            activate(gate, e, load(row + k), dx, start + channels.first + k, count);
          });
    }
    const auto add = DUDLEY_LAMBDA(Index column, Index at, Index length) {
      if (at >= 0) add_to(dx + at, row + column, length);
    };
    each_run(s, channels, add, add);
  }

  Index pixel(Site s) const {
    return ((s.sample * c.out_height + s.y) * c.out_width + s.x) * c.out_channels;
  }

  DUDLEY_INLINE void emit(const float* row, Index, Site s, Span channels, const Epilogue& e,
                          float* y, const DirectSums&) const {
    finish_pixel(e, row, s.sample, channels, y, pixel(s));
  }

  DUDLEY_INLINE void absorb(const float* dy, Site s, Span channels, float* row, Index) const {
    const float* source = dy + pixel(s) + channels.first;
    each_vector(
        channels.count,
        DUDLEY_LAMBDA(Index k, Index count) { store(row + k, load(source + k, count)); });
  }

  static const float* expand(const float* packed, Index, int, float*) { return packed; }

  static DUDLEY_INLINE void fold(const float* sums, Index, Vec (&parts)[kParts]) {
    parts[0] = load(sums);
  }
};

}  // namespace
}  // namespace dudley::cpu

// A piece of an image with few channels, laid out so that a conv reads it without copying windows.
//
// It has a zero-padded plane for each channel and phase of the stride. Output pixel (y, x) has the
// position y * pitch + x, and each tap of the filter lies a fixed distance from there.
#pragma once

#include "images.h"

namespace dudley::cpu {
namespace {

struct Canvas {
  const Conv c;
  const Index halo_h = (c.kernel_h - 1) / c.stride_h, halo_w = (c.kernel_w - 1) / c.stride_w;
  const Index lines = most(c.out_height + halo_h, ceil_div(c.height + c.pad_h, c.stride_h));
  const Index pitch = most(c.out_width + halo_w, ceil_div(c.width + c.pad_w, c.stride_w));
  const Index reach = halo_h * pitch + halo_w;  // from a position to its furthest tap
  // A sample's positions come in pieces that fit L2, yet are long beside their overlap.
  const Index pieces = ceil_div(lines * pitch, most(2048, 8 * reach));
  const Index piece_length = ceil_div(lines * pitch, pieces);
  const Index plane = spread(piece_length + 2 * reach + 2 * kLanes);
  const Index size = c.in_channels * c.stride_h * c.stride_w * plane;

  struct Piece {
    Index sample, first, end;
  };

  Piece piece(Index item) const {
    const Index first = item % pieces * piece_length;
    return {item / pieces, first, least(lines * pitch, first + piece_length)};
  }

  Index plane_start(Index channel, Index phase_h, Index phase_w) const {
    return ((channel * c.stride_h + phase_h) * c.stride_w + phase_w) * plane;
  }

  Index place(Index channel, Index i, Index j) const {
    const Index start = plane_start(channel, i % c.stride_h, j % c.stride_w);
    return start + i / c.stride_h * pitch + j / c.stride_w;
  }

  // The first output pixel of a sample at or after a position.
  Index pixel(Index position) const {
    const Index index = position / pitch * c.out_width + least(position % pitch, c.out_width);
    return least(index, c.out_height * c.out_width);
  }

  // Calls visit(offset in the canvas, offset in the image, step in the image, count) for the runs
  // of positions that are not padding. The canvas starts at the piece's first position.
  template <class Visit>
  DUDLEY_INLINE void each_run(Piece p, Visit visit) const {
    const Index across = input_of(c).pixel_step, deep = input_of(c).channel_step;
    const Index start = p.sample * c.height * c.width * c.in_channels;
    for (Index j = 0; j < c.stride_w; ++j) {
      const Index left = ceil_div(c.pad_w - j, c.stride_w);
      const Index right = ceil_div(c.width + c.pad_w - j, c.stride_w);
      for (Index line = p.first / pitch; line * pitch < p.end; ++line) {
        const Index low = most(left, p.first - line * pitch);
        const Index count = least(right, p.end - line * pitch) - low;
        for (Index i = 0; i < c.stride_h && count > 0; ++i) {
          const Index y = line * c.stride_h + i - c.pad_h, x = low * c.stride_w + j - c.pad_w;
          for (Index channel = 0; channel < c.in_channels && y >= 0 && y < c.height; ++channel) {
            visit(plane_start(channel, i, j) + line * pitch + low - p.first,
                  start + channel * deep + (y * c.width + x) * across, c.stride_w * across, count);
          }
        }
      }
    }
  }

  // With all that the piece's taps reach.
  void read(const float* image, Piece p, float* canvas) const {
    clear(canvas, size);
    each_run(
        {p.sample, p.first, p.end + reach},
        DUDLEY_LAMBDA(Index to, Index from, Index step, Index count) {
          if (step == 2 && count >= kLanes)
            return copy_every_other(image + from, canvas + to, count, Lanes{});
          copy_strided(image + from, step, canvas + to, 1, count);
        });
  }

  void write(const float* canvas, Piece p, float* image) const {
    each_run(
        p, DUDLEY_LAMBDA(Index from, Index to, Index step, Index count) {
          copy_strided(canvas + from, 1, image + to, step, count);
        });
  }

  // Of at least a vector. The second load starts a float early, to stay inside the image.
  template <int... kLane>
  static DUDLEY_INLINE void copy_every_other(const float* source, float* target, Index count,
                                             std::integer_sequence<int, kLane...>) {
    for (Index k = 0; k < count; k += kLanes) {
      const Index at = least(k, count - kLanes);
      const Vec low = load(source + 2 * at), high = load(source + 2 * at + kLanes - 1);
      store(target + at, DUDLEY_PICK(low, high, (2 * kLane + 2 * kLane / kLanes)...));
    }
  }

  static DUDLEY_INLINE void copy_strided(const float* source, Index source_step, float* target,
                                         Index target_step, Index count) {
    _Pragma("GCC unroll 4") for (Index k = 0; k < count; ++k) {
      __builtin_memcpy(target + k * target_step, source + k * source_step, sizeof(float));
    }
  }
};

}  // namespace
}  // namespace dudley::cpu

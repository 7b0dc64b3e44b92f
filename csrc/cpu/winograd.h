// The scheme of `direct.h` for the convs that transforms.h serves, with a row for each tile.
//
// A strided conv is a stride-1 conv on its phases, which here are the cells. A 4 x 4 stride-2 conv
// so has 2 x 2 taps a cell, and 25 products give 4 x 4 outputs where the direct way takes 64.
#pragma once

#include "doubts.h"
#include "transforms.h"

namespace dudley::cpu {
namespace {

// A square of pixels, `step` apart, some of which may lie outside the image.
template <int kSize>
struct Patch {
  Index corner, down, across;
  Index ahead;  // to about the tile below, or in the next sample: too far for the hardware to guess
  unsigned inside = 0;  // a bit for each pixel

  DUDLEY_INLINE Patch(Site s, Index step, Index height, Index width, Index channels, Index channel)
      : corner(((s.sample * height + s.y) * width + s.x) * channels + channel),
        down(step * width * channels),
        across(step * channels),
        ahead(least(height, 4 * step) * width * channels) {
    unsigned lines = 0, columns = 0;
    DUDLEY_UNROLL for (int k = 0; k < kSize; ++k) {
      lines |= unsigned(std::uint64_t(s.y + k * step) < std::uint64_t(height)) << k * kSize;
      columns |= unsigned(std::uint64_t(s.x + k * step) < std::uint64_t(width)) << k;
    }
    inside = lines * columns;
  }

  DUDLEY_INLINE Patch moved(Index channels) const {
    Patch patch = *this;
    patch.corner = opaque(corner + channels), patch.inside = opaque(inside);
    patch.down = opaque(down), patch.across = opaque(across);
    return patch;
  }
  DUDLEY_INLINE bool has(int i, int j) const {
    return __builtin_expect(inside & 1u << (i * kSize + j), 1);
  }
  DUDLEY_INLINE Index at(int i, int j) const { return corner + i * down + j * across; }
};

template <int kTaps, int kStride>
struct Winograd {
  static constexpr int kSide = kPoints, kParts = kTaps * kTaps, kTile = kPoints + 1 - kTaps;
  // The point 1 weighs all of a tile's pixels alike.
  static constexpr int kSumProduct = kSide + 1;
  using Output = OutputMatrix<kTile>;
  using Filter = FilterMatrix<kTaps>;
  const Conv c;

  static bool suits(const Conv& c) {
    const Winograd scheme{c};
    const Index kernel = kTaps * kStride, rows = scheme.rows_h() * scheme.rows_w();
    // Thin layers and ragged tiles do not repay the transforms.
    return c.kernel_h == kernel && c.kernel_w == kernel && c.stride_h == kStride &&
           c.stride_w == kStride && c.dilation_h == 1 && c.dilation_w == 1 &&
           least(c.in_channels, c.out_channels) >= 16 * c.groups &&
           5 * rows * kSide * kSide <= 4 * c.out_height * c.out_width * kParts;
  }

  Index rows_h() const { return ceil_div(c.out_height, kTile); }
  Index rows_w() const { return ceil_div(c.out_width, kTile); }
  Index cells() const { return kStride * kStride; }
  Index tap(Index cell, int part) const {
    return (part / kTaps * kStride + cell / kStride) * c.kernel_w + part % kTaps * kStride +
           cell % kStride;
  }
  static CellAndPart cell_and_part(Index tap) {
    const int i = tap / (kTaps * kStride), j = tap % (kTaps * kStride);
    return {i % kStride * kStride + j % kStride, i / kStride * kTaps + j / kStride};
  }

  DUDLEY_INLINE Patch<kSide> input_patch(Site s, int cell, Span channels) const {
    const Index top = s.y * kTile * kStride + cell / kStride - c.pad_h;
    const Index left = s.x * kTile * kStride + cell % kStride - c.pad_w;
    return {{s.sample, top, left}, kStride, c.height, c.width, c.in_channels, channels.first};
  }

  DUDLEY_INLINE Patch<kTile> output_patch(Site s, Span channels) const {
    const Site corner{s.sample, s.y * kTile, s.x * kTile};
    return {corner, 1, c.out_height, c.out_width, c.out_channels, channels.first};
  }

  template <class Matrix, int kSize>
  static DUDLEY_INLINE void to_rows(const float* image, Patch<kSize> where, Index channels,
                                    float* row, Index plane) {
    each_vector(
        channels, DUDLEY_LAMBDA(Index k, Index count) {
          const auto patch = where.moved(k);
          float* target = row + k;
          transform<Matrix>(
              DUDLEY_LAMBDA(int i, int j) {
                if (!patch.has(i, j)) return Vec{};
                if (least(i, j) >= kSize - kTile) prefetch(image, patch.at(i, j) + patch.ahead);
                return load(image + patch.at(i, j), count);
              },
              DUDLEY_LAMBDA(int i, int j, Vec value) {
                store(target, value);
                prefetch<kForStore>(target, 32);
                target = opaque(target + plane);
              });
        });
  }

  // Calls write(i, j, value) for each pixel. The bias goes in before the transform, once for all.
  template <class Matrix, class Write>
  static DUDLEY_INLINE void from_rows(const float* source, Index plane, Vec bias, Write write) {
    const Index line = opaque(kSide * plane);
    transform<Transposed<Matrix>>(
        DUDLEY_LAMBDA(int i, int j) {
          const Vec value = load(source + i * line);
          if (i + 1 == kSide) source = opaque(source + plane);
          return i * kSide + j == kSumProduct ? value + bias : value;
        },
        write);
  }

  void gather(const float* x, Site s, Span channels, float* row, Index plane) const {
    for (int cell = 0; cell < cells(); ++cell, row += channels.count) {
      to_rows<InputMatrix>(x, input_patch(s, cell, channels), channels.count, row, plane);
    }
  }

  bool is_pointwise() const { return false; }

  bool scatter_finishes() const {
    return (rows_h() * kTile + kTaps - 1) * kStride >= c.height + c.pad_h &&
           (rows_w() * kTile + kTaps - 1) * kStride >= c.width + c.pad_w;
  }

  // Tiles overlap, and come in order. The first to reach a pixel writes it; the last finishes it.
  void scatter(const float* row, Index plane, Site s, Span channels, const Epilogue& epilogue,
               float* dx) const {
    const Epilogue e = epilogue;  // a copy, which the stores cannot alias
    const bool below = s.y > 0, beside = s.x > 0;
    const bool bottom = s.y + 1 == rows_h(), right = s.x + 1 == rows_w();
    for (int cell = 0; cell < cells(); ++cell, row += channels.count) {
      const auto where = input_patch(s, cell, channels);
      each_gated_vector(
          e, channels.count, DUDLEY_LAMBDA(auto gate, Index k, Index count) {
            const auto patch = where.moved(k);
            from_rows<InputMatrix>(
                row + k, plane, -Vec{}, DUDLEY_LAMBDA(int i, int j, Vec value) {
                  if (!patch.has(i, j)) return;
                  const Index at = patch.at(i, j);
                  prefetch<kForStore>(dx, at + 16);
                  if (i < kTile && j < kTile) prepare_store(gate, e, dx, at + patch.ahead);
                  if ((i < kTaps - 1 && below) || (j < kTaps - 1 && beside))
                    value += load(dx + at, count);
                  if ((i < kTile || bottom) && (j < kTile || right))
                    return activate(gate, e, value, dx, at, count);
                  store(dx + at, value, count);
                });
          });
    }
  }

  void emit(const float* row, Index plane, Site s, Span channels, const Epilogue& epilogue,
            float* y, const DirectSums& direct) const {
    const Epilogue e = epilogue;
    const auto where = output_patch(s, channels);
    each_gated_vector(
        e, channels.count, DUDLEY_LAMBDA(auto gate, Index k, Index count) {
          const auto patch = where.moved(k);
          const Vec bias = bias_of(e, s.sample, channels.first + k, count);
          Doubt doubt;
          from_rows<Output>(
              row + k, plane, bias, DUDLEY_LAMBDA(int i, int j, Vec value) {
                doubt.rounds_with(value);
                if (!patch.has(i, j)) return;
                doubt.needs_sign_of(value);
                prepare_store(gate, e, y, patch.at(i, j) + patch.ahead);
                activate(gate, e, value, y, patch.at(i, j), count);
              });
          if (!doubt.arises()) return;
          settle(row + k, plane, s, {channels.first + k, count}, doubt, epilogue, y, direct);
        });
  }

  __attribute__((noinline)) void settle(const float* row, Index plane, Site s, Span filters,
                                        Doubt doubt, const Epilogue& e, float* y,
                                        const DirectSums& direct) const {
    Vec values[kTile][kTile];
    from_rows<Output>(
        row, plane, bias_of(e, s.sample, filters.first, filters.count),
        DUDLEY_LAMBDA(int i, int j, Vec value) { values[i][j] = value; });
    for (Index i = 0; i < least(kTile, c.out_height - s.y * kTile); ++i) {
      for (Index j = 0; j < least(kTile, c.out_width - s.x * kTile); ++j) {
        const Site pixel{s.sample, s.y * kTile + i, s.x * kTile + j};
        direct.settle(pixel, filters, values[i][j], doubt.covers(values[i][j]), e, y);
      }
    }
  }

  void absorb(const float* dy, Site s, Span channels, float* row, Index plane) const {
    to_rows<Output>(dy, output_patch(s, channels), channels.count, row, plane);
  }

  // The kSide panels of one line of points. All 25 would not stay in the cache.
  static const float* expand(const float* packed, Index depth, int line, float* panels) {
    float factors[kTaps];
    for (int i = 0; i < kTaps; ++i) factors[i] = Filter::at(line, i);
    const Index size = depth * kPanel, stride = spread(size);
    for (Index k = 0; k < size; k += kLanes) {
      Vec half[kTaps] = {}, out[kSide];
      DUDLEY_UNROLL for (int part = 0; part < kParts; ++part) {
        half[part % kTaps] += factors[part / kTaps] * load(packed + part * stride + k);
      }
      apply<Filter>(half, out);
      DUDLEY_UNROLL for (int j = 0; j < kSide; ++j) store(panels + j * stride + k, out[j]);
    }
    return panels;
  }

  // A tap whose inputs and deltas never meet is left with the rounding of sums that cancel. Adam
  // would scale that up to a step, so whatever is that small becomes zero.
  static DUDLEY_INLINE void fold(const float* sums, Index plane, Vec (&parts)[kParts]) {
    constexpr float kRounding = 0x1p-21f;
    Vec size{};
    transform<Transposed<Filter>>(
        DUDLEY_LAMBDA(int i, int j) {
          const Vec sum = load(sums + (i * kSide + j) * plane);
          size += magnitude(sum) * (Filter::kLargest[i] * Filter::kLargest[j] * kRounding);
          return sum;
        },
        DUDLEY_LAMBDA(int i, int j, Vec value) {
          parts[i * kTaps + j] = magnitude(value) < size ? Vec{} : value;
        });
  }
};

}  // namespace
}  // namespace dudley::cpu

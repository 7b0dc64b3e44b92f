// The products of groups that are narrower than a vector, depthwise convs among them.
//
// A vector holds several groups' channels. For each tap, line k of the filters has in lane l the
// weight from source channel l to result channel l ^ k. So a product moves no value between lanes:
// only its finished sums do, and no group's infinity reaches another.
#pragma once

#include "gemm.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

constexpr int kSumRegisters = 2 * kTileRows, kPixelsInTurn = 2;

// The channels of each group, where these products serve, or else 0.
Index narrow_width(const Conv& c) {
  const Index width = c.in_channels / c.groups;
  const bool fills_vectors = c.in_channels == c.out_channels && c.in_channels % kLanes == 0;
  return fills_vectors && width < kLanes && kLanes % width == 0 ? width : 0;
}

template <int kWidth = kLanes / 2, class Work>
DUDLEY_INLINE void with_width(Index width, Work work) {
  if constexpr (kWidth > 1) {
    if (width < kWidth) return with_width<kWidth / 2>(width, work);
  }
  work(Count<kWidth>{});
}

template <int kBits, int... kLane>
DUDLEY_INLINE Vec crossed(Vec value, std::integer_sequence<int, kLane...>) {
  return DUDLEY_PICK(value, value, (kLane ^ kBits)...);
}

// The sum over k of sums[k], with each lane l moved to l ^ k.
template <int kBit, int kWidth>
DUDLEY_INLINE Vec gathered(Vec (&sums)[kWidth]) {
  if constexpr (kBit == 0) {
    return sums[0];
  } else {
    DUDLEY_UNROLL for (int k = 0; k < kBit; ++k) sums[k] += crossed<kBit>(sums[k + kBit], Lanes{});
    return gathered<kBit / 2>(sums);
  }
}

// Calls work(k, `value` with each lane l moved to l ^ k), for so many k from `kFirst`.
template <int kCount, int kFirst = 0, class Work>
DUDLEY_INLINE void each_crossing(Vec value, Work work) {
  work(kFirst, crossed<kFirst>(value, Lanes{}));
  if constexpr (kFirst + 1 < kCount) each_crossing<kCount, kFirst + 1>(value, work);
}

// sums[i][j] += left(i) * right(j). The fewer of the two stay in registers.
template <int kLefts, int kRights, class Left, class Right>
DUDLEY_INLINE void add_outer(Left left, Right right, Vec (&sums)[kLefts][kRights]) {
  constexpr bool kHoldsLeft = kLefts < kRights;
  constexpr int kFewer = least(kLefts, kRights), kMore = most(kLefts, kRights);
  Vec held[kFewer];
  DUDLEY_UNROLL for (int n = 0; n < kFewer; ++n) { held[n] = kHoldsLeft ? left(n) : right(n); }
  DUDLEY_UNROLL for (int m = 0; m < kMore; ++m) {
    const Vec other = kHoldsLeft ? right(m) : left(m);
    DUDLEY_UNROLL for (int n = 0; n < kFewer; ++n) {
      (kHoldsLeft ? sums[n][m] : sums[m][n]) += held[n] * other;
    }
  }
}

constexpr int narrow_rows(int width) { return least(kTileRows, kSumRegisters / width); }

template <int kWidth>
__attribute__((noinline)) void sum_along_taps(const AlongChannels& terms, const Sums out) {
  constexpr int kRows = narrow_rows(kWidth);
  for (Index first = 0; first < out.rows; first += kRows) {
    const float* starts[kRows];
    terms.find_rows(first, out.rows, starts);
    for (Index lane = 0; lane < out.width; lane += kLanes) {
      Vec sums[kRows][kWidth] = {};
      for (const Stretch* stretch = terms.stretches; stretch != terms.end; ++stretch) {
        terms.lookahead.take_turn();
        const Index at = opaque(stretch->a + lane);
        const float* lines = terms.b + stretch->b + lane;
        add_outer(
            DUDLEY_LAMBDA(int row) { return load(starts[row] + at); },
            DUDLEY_LAMBDA(int k) { return load(lines + k * out.width); }, sums);
      }
      float* target = out.values + first * out.width + lane;
      DUDLEY_UNROLL for (int row = 0; row < kRows; ++row, target += out.width) {
        if (first + row < out.rows) store(target, gathered<kWidth / 2>(sums[row]));
      }
    }
  }
}

constexpr int narrow_taps(int width) {
  return kSumRegisters / width >= 9 ? 9 : kSumRegisters / width >= 5 ? 5 : 3;
}

// The weight gradient's. Each of the `taps` has its sources and its lines of sums somewhere.
template <int kWidth, class Deltas>
__attribute__((noinline)) void sum_along_pixels(const AlongPixels terms, const List<Stretch>& taps,
                                                Deltas deltas_at, const Sums out) {
  constexpr int kTaps = narrow_taps(kWidth);
  for (Index first = 0; first < taps.size(); first += kTaps) {
    const float* starts[kTaps];
    DUDLEY_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      starts[tap] = opaque(terms.a + taps[least(first + tap, taps.size() - 1)].a);
    }
    for (Index lane = 0; lane < out.width; lane += kLanes) {
      Vec sums[kTaps][kWidth] = {};
      for (Index pixel = 0; pixel < terms.length; ++pixel) {
        if (pixel % kPixelsInTurn == 0) terms.lookahead.take_turn();
        const Index at = opaque(terms.places[pixel] + lane);
        each_crossing<kWidth>(
            deltas_at(pixel, lane), DUDLEY_LAMBDA(int k, Vec deltas) {
              DUDLEY_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
                sums[tap][k] += load(starts[tap] + at) * deltas;
              }
            });
      }
      DUDLEY_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        if (first + tap >= taps.size()) break;
        float* target = out.values + taps[first + tap].b + lane;
        DUDLEY_UNROLL for (int k = 0; k < kWidth; ++k, target += out.width) {
          store(target, out.accumulate ? load(target) + sums[tap][k] : sums[tap][k]);
        }
      }
    }
  }
}

void multiply_narrow(Index width, const AlongPixels& terms, const List<Stretch>& taps, Sums out) {
  const auto deltas = [b = terms.b, step = out.width](Index pixel, Index lane) {
    return load(b + pixel * step + lane);
  };
  with_width(width, [&](auto fixed) { sum_along_pixels<fixed()>(terms, taps, deltas, out); });
}

void multiply_narrow(Index width, const AlongChannels& terms, Sums out) {
  with_width(width, [&](auto fixed) { sum_along_taps<fixed()>(terms, out); });
}

}  // namespace
}  // namespace dudley::cpu

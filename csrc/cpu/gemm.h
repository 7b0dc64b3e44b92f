// The matrix product at the heart of every pass: rows of `a` times one panel of `b`.
#pragma once

#include "lookahead.h"

namespace dudley::cpu {
namespace {

// The sums fill 12 of 16 registers, or 24 of 32.
constexpr int kTileRows = kLanes == 16 ? 12 : 6, kRowStep = kTileRows / 3;
constexpr int kPanel = 2 * kLanes, kWidePanel = 4 * kLanes;  // the second needs 32 registers
constexpr Index kTurn = 16;  // terms of a tile's sums, between two turns of the lookahead

template <int kRows, int kVectors, class Factor>
DUDLEY_INLINE void add_line(const float* line, Factor factor_of, Vec (&sums)[kRows][kVectors]) {
  Vec columns[kVectors];
  DUDLEY_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load(line + v * kLanes);
  DUDLEY_UNROLL for (int row = 0; row < kRows; ++row) {
    const float factor = factor_of(row);
    DUDLEY_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += factor * columns[v];
  }
}

// Sums for rows of a panel, which is one, two or four vectors wide.
struct Sums {
  float* values;
  Index rows, width;
  bool accumulate;
};

// Some terms of a sum: where their factors start.
struct Stretch {
  Index a, b;
};

// Each stretch adds a[rows[row] + k] times line k of `b`, for k under `length`.
struct AlongChannels {
  const float* a;
  const Index* rows;
  const float* b;
  const Stretch *stretches, *end;
  Index length;
  Index a_ahead, b_ahead;  // to a later product's, which are prefetched
  Lookahead& lookahead;

  // The last of `count` rows stands in for those after it.
  template <int kRows>
  DUDLEY_INLINE void find_rows(Index first, Index count, const float* (&starts)[kRows]) const {
    DUDLEY_UNROLL for (int row = 0; row < kRows; ++row) {
      starts[row] = opaque(a + rows[least(first + row, count - 1)]);
    }
  }

  template <int kRows, int kVectors>
  DUDLEY_INLINE void add(Index first, Vec (&sums)[kRows][kVectors]) const {
    const float* starts[kRows];
    DUDLEY_UNROLL for (int row = 0; row < kRows; ++row) starts[row] = opaque(a + rows[first + row]);
    for (const Stretch* stretch = stretches; stretch != end; ++stretch) {
      const float* line = b + stretch->b;
      for (Index k = stretch->a, last = k + length; k < last;) {
        lookahead.take_turn();
        if (a_ahead) {
          const Index later = opaque(k + a_ahead);
          DUDLEY_UNROLL for (const float* start : starts) prefetch(start, later);
        }
        for (const Index stop = least(last, k + kTurn); k < stop; ++k, line += kVectors * kLanes) {
          DUDLEY_UNROLL for (int at = 0; at < kVectors * kLanes; at += 16)
              prefetch(line, b_ahead + at);
          add_line(line, DUDLEY_LAMBDA(int row) { return starts[row][k]; }, sums);
        }
      }
    }
  }
};

// Adds a[places[k] + row] times line k of `b`, for k under `length`.
struct AlongPixels {
  const float* a;
  const Index* places;
  const float* b;
  Index length;
  Lookahead& lookahead;

  template <int kRows, int kVectors>
  DUDLEY_INLINE void add(Index first, Vec (&sums)[kRows][kVectors]) const {
    const float *line = b, *start = a + first;
    for (Index k = 0; k < length;) {
      lookahead.take_turn();
      for (const Index stop = least(length, k + kTurn); k < stop; ++k, line += kVectors * kLanes) {
        const float* factors = opaque(start + places[k]);
        add_line(line, DUDLEY_LAMBDA(int row) { return factors[row]; }, sums);
      }
    }
  }
};

template <int kRows, int kVectors, class Terms>
__attribute__((noinline)) void multiply_tile(const Terms& terms, const Sums& out, Index first) {
  float* target = out.values + first * kVectors * kLanes;
  DUDLEY_UNROLL for (int line = 0; line < kRows * kVectors * kLanes / 16; ++line) {
    prefetch<kForStore>(target, line * 16);
  }
  Vec sums[kRows][kVectors] = {};
  terms.add(first, sums);
  const Index rows = out.rows - first;
  const bool accumulate = out.accumulate;
  DUDLEY_UNROLL for (int row = 0; row < kRows; ++row) {
    if (row > kRows - kRowStep && row >= rows) break;
    DUDLEY_UNROLL for (int v = 0; v < kVectors; ++v, target += kLanes) {
      store(target, accumulate ? load(target) + sums[row][v] : sums[row][v]);
    }
  }
}

template <int kCount>
using Count = std::integral_constant<int, kCount>;

// Calls work(rows, first) for tiles that cover `count` rows, with their size as a constant.
template <int kStep = kRowStep, class Work>
DUDLEY_INLINE void each_tile(Index count, Work work) {
  Index first = 0, steps = ceil_div(count, kStep);
  // A tile of one step waits on its own sums, so two tiles of two take the place of three and one.
  for (; steps == 3 || steps > 4; steps -= 3, first += 3 * kStep) work(Count<3 * kStep>{}, first);
  for (; steps > 1; steps -= 2, first += 2 * kStep) work(Count<2 * kStep>{}, first);
  if (steps) work(Count<kStep>{}, first);
}

// It reads the factors of whole steps of rows.
template <class Terms>
void multiply(const Terms& terms, const Sums& out) {
  each_tile(
      out.rows, DUDLEY_LAMBDA(auto rows, Index first) {
        out.width == kPanel ? multiply_tile<rows(), 2>(terms, out, first)
                            : multiply_tile<rows(), 1>(terms, out, first);
      });
}

void multiply_wide(const AlongPixels& terms, const Sums& out) {
  each_tile<kRowStep / 2>(
      out.rows,
      DUDLEY_LAMBDA(auto rows, Index first) { multiply_tile<rows(), 4>(terms, out, first); });
}

// A product whose a[row][k] lies at a + rows[row] + steps[k]. Without `steps`, steps[k] is k.
struct ScatteredProduct {
  const float* a;
  const Index *rows, *steps;
  const float* b;
  Index b_step, depth;
  Index b_ahead = 0;  // how far on to prefetch `b`, if at all
};

template <int kRows>
DUDLEY_INLINE void add_products(const ScatteredProduct p, Vec (&sums)[kRows][2]) {
  const float *rows[kRows], *b = p.b;
  DUDLEY_UNROLL for (int row = 0; row < kRows; ++row) rows[row] = opaque(p.a + p.rows[row]);
  _Pragma("GCC unroll 4") for (Index k = 0; k < p.depth; ++k, b += p.b_step) {
    if (p.b_ahead) prefetch(b, p.b_ahead);
    const Index step = p.steps ? p.steps[k] : k;
    add_line(b, DUDLEY_LAMBDA(int row) { return rows[row][step]; }, sums);
  }
}

}  // namespace
}  // namespace dudley::cpu

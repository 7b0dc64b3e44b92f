// The matrix product at the heart of every pass: rows of `a` times one panel of `b`.
#pragma once

#include "simd.h"

namespace dudley::cpu {
namespace {

// The sums fill 12 of 16 registers, or 24 of 32.
constexpr int kTileRows = kLanes == 16 ? 12 : 6;
constexpr int kPanel = 2 * kLanes;

struct Product {
  const float* a;
  Index a_row, a_step;  // strides between rows, and along the sum
  const float* b;
  Index b_step;
  float* c;
  Index c_row;
  Index depth;
  bool accumulates;
  Index b_ahead;  // to a later product's `b`, which is prefetched
};

template <int kRows, int kVectors>
DUDLEY_INLINE void multiply_tile(const Product& p, Index first) {
  Vec sums[kRows][kVectors] = {};
  // A pointer for each four rows, so that all their addresses fit the registers.
  const float *a[(kRows + 3) / 4], *b = p.b;
  const Index a_row = p.a_row, a_step = p.a_step, b_step = p.b_step, b_ahead = p.b_ahead;
  DUDLEY_UNROLL for (int row = 0; row < kRows; row += 4) a[row / 4] = p.a + (first + row) * a_row;
  _Pragma("GCC unroll 4") for (Index k = p.depth; k > 0; --k, b += b_step) {
    Vec columns[kVectors];
    DUDLEY_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load(b + v * kLanes);
    DUDLEY_UNROLL for (int at = 0; at < kVectors * kLanes; at += 16) prefetch(b, b_ahead + at);
    DUDLEY_UNROLL for (int row = 0; row < kRows; ++row) {
      const float factor = a[row / 4][row % 4 * a_row];
      DUDLEY_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += factor * columns[v];
    }
    DUDLEY_UNROLL for (const float*& four : a) four = opaque(four + a_step);
  }
  float* c = p.c + first * p.c_row;
  const Index c_row = p.c_row;
  const bool accumulates = p.accumulates;
  DUDLEY_UNROLL for (int row = 0; row < kRows; ++row) {
    DUDLEY_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* target = c + row * c_row + v * kLanes;
      store(target, accumulates ? load(target) + sums[row][v] : sums[row][v]);
    }
  }
}

template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_rows(const Product& p, Index first, Index end) {
  for (; first + kRows <= end; first += kRows) multiply_tile<kRows, kVectors>(p, first);
  if constexpr (kRows > 1) {
    if (first < end) multiply_rows<(kRows > 4 ? kRows - 2 : kRows - 1), kVectors>(p, first, end);
  }
}

// A product whose a[row][k] lies at a + rows[row] + steps[k]. Without `steps`, steps[k] is k.
struct ScatteredProduct {
  const float* a;
  const Index *rows, *steps;
  const float* b;
  Index b_step, depth;
  Index b_ahead = 0;  // how far on to prefetch `b`, if at all
};

DUDLEY_INLINE void add_products(const ScatteredProduct p, Vec (&sums)[kTileRows][2]) {
  const float *rows[kTileRows], *b = p.b;
  DUDLEY_UNROLL for (int row = 0; row < kTileRows; ++row) rows[row] = opaque(p.a + p.rows[row]);
  _Pragma("GCC unroll 4") for (Index k = 0; k < p.depth; ++k, b += p.b_step) {
    if (p.b_ahead) prefetch(b, p.b_ahead);
    const Index step = p.steps ? p.steps[k] : k;
    const Vec low = load(b), high = load(b + kLanes);
    DUDLEY_UNROLL for (int row = 0; row < kTileRows; ++row) {
      const float factor = rows[row][step];
      sums[row][0] += factor * low, sums[row][1] += factor * high;
    }
  }
}

// Writes whole vectors, so `b` and `c` must have room for `columns` rounded up.
void multiply(const Product& p, Index rows, Index columns) {
  if (columns <= kLanes) return multiply_rows<kTileRows, 1>(p, 0, rows);
  // A last tile of two rows would wait on its own sums, so two tiles of four end such a product.
  const Index tail = rows > kTileRows && rows % kTileRows == 2 && kTileRows == 6 ? 8 : 0;
  multiply_rows<kTileRows, 2>(p, 0, rows - tail);
  if (tail) multiply_rows<4, 2>(p, rows - tail, rows);
}

}  // namespace
}  // namespace dudley::cpu

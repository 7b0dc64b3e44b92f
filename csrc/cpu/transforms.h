// Winograd's minimal filtering on the points 0, 1, -1, 2 and infinity: 25 products for each tile.
//
//   y = A' [(G w G') * (B' x B)] A
#pragma once

#include "simd.h"

namespace dudley::cpu {
namespace {

constexpr int kPoints = 5;

constexpr float power(int point, int exponent, int degree) {
  constexpr float kFinite[] = {0, 1, -1, 2};
  if (point == kPoints - 1) return exponent == degree;
  return exponent ? kFinite[point] * power(point, exponent - 1, degree) : 1;
}

// Each matrix has a row for each point.
struct InputMatrix {  // B'
  static constexpr int kRows = kPoints, kColumns = kPoints;
  static constexpr float at(int point, int k) {
    constexpr float kValues[kRows][kColumns] = {{2, -1, -2, 1, 0},
                                                {0, -2, -1, 1, 0},
                                                {0, 2, -3, 1, 0},
                                                {0, -1, 0, 1, 0},
                                                {0, 2, -1, -2, 1}};
    return kValues[point][k];
  }
};

template <int kOutputs>
struct OutputMatrix {  // A
  static constexpr int kRows = kPoints, kColumns = kOutputs;
  static constexpr float at(int point, int k) { return power(point, k, kOutputs - 1); }
};

template <int kTaps>
struct FilterMatrix {  // G
  static constexpr int kRows = kPoints, kColumns = kTaps;
  // Of each row, in size.
  static constexpr float kLargest[] = {1 / 2.f, 1 / 2.f, 1 / 6.f, (1 << kTaps) / 12.f, 1};
  static constexpr float at(int point, int k) {
    constexpr float kNorms[] = {2, -2, -6, 6, 1};
    return power(point, k, kTaps - 1) / kNorms[point];
  }
};

template <class Matrix>
struct Transposed {
  static constexpr int kRows = Matrix::kColumns, kColumns = Matrix::kRows;
  static constexpr float at(int row, int k) { return Matrix::at(k, row); }
};

// A sum starts from a factor of 1 where it can, which saves a multiplication.
template <class Matrix>
constexpr int first_term(int row) {
  int first = 0;
  for (int k = 0; k < Matrix::kColumns; ++k) {
    if (Matrix::at(row, k) == 1 || Matrix::at(row, first) == 0) first = k;
  }
  return first;
}

// Row kRow of the matrix times `in`, without the terms that are zero.
template <class Matrix, int kRow, int kTerms = Matrix::kColumns>
DUDLEY_INLINE Vec combine(const Vec (&in)[Matrix::kColumns]) {
  constexpr int kFirst = first_term<Matrix>(kRow), kTerm = kTerms ? kTerms - 1 : kFirst;
  constexpr float kFactor = Matrix::at(kRow, kTerm);
  if constexpr (kTerms == 0) {
    return kFactor * in[kFirst];
  } else if constexpr (kFactor == 0 || kTerm == kFirst) {
    return combine<Matrix, kRow, kTerms - 1>(in);
  } else {
    return combine<Matrix, kRow, kTerms - 1>(in) + kFactor * in[kTerm];
  }
}

template <class Matrix, int kRow = 0>
DUDLEY_INLINE void apply(const Vec (&in)[Matrix::kColumns], Vec (&out)[Matrix::kRows]) {
  out[kRow] = combine<Matrix, kRow>(in);
  if constexpr (kRow + 1 < Matrix::kRows) apply<Matrix, kRow + 1>(in, out);
}

// M X M', where X[i][j] = read(i, j), handed to write(i, j, value). Both go line by line.
template <class Matrix, class Read, class Write>
DUDLEY_INLINE void transform(Read read, Write write) {
  Vec half[Matrix::kColumns][Matrix::kRows], in[Matrix::kColumns], out[Matrix::kRows];
  DUDLEY_UNROLL for (int j = 0; j < Matrix::kColumns; ++j) {
    DUDLEY_UNROLL for (int i = 0; i < Matrix::kColumns; ++i) in[i] = read(i, j);
    apply<Matrix>(in, half[j]);
  }
  DUDLEY_UNROLL for (int i = 0; i < Matrix::kRows; ++i) {
    DUDLEY_UNROLL for (int j = 0; j < Matrix::kColumns; ++j) in[j] = half[j][i];
    apply<Matrix>(in, out);
    DUDLEY_UNROLL for (int j = 0; j < Matrix::kRows; ++j) write(i, j, out[j]);
  }
}

}  // namespace
}  // namespace dudley::cpu

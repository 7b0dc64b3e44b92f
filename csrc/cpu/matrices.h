// The matrices of Winograd's minimal filtering, derived from its points as the code is compiled.
//
//   y = A' [(G w) * (B' x)]
//
// F(m, r) gives m results of r taps with m + r - 1 products, one at each point. The first point is
// zero, where only the first tap counts. The last is infinity, where only the last tap does.
#pragma once

#include "simd.h"

namespace dudley::cpu {
namespace {

constexpr int kMaxPoints = 8;

// Opposite points halve the work. For 5 to 7, these are the sixteenths that round least, or nearly.
constexpr double finite_point(int points, int index) {
  constexpr double kUsual[] = {0, 1, -1, 2, -2, 0.5, -0.5};
  constexpr double kSearched[][6] = {{0, 0.75, -0.75, 1.625},
                                     {0, 0.6875, -0.6875, 1.5, -1.5},
                                     {0, 0.5625, -0.5625, 1.0625, -1.0625, 2.5}};
  return points >= 5 && points <= 7 ? kSearched[points - 5][index] : kUsual[index];
}

constexpr double power(int points, int point, int exponent, int degree) {
  if (point == points - 1) return exponent == degree;
  return exponent ? finite_point(points, point) * power(points, point, exponent - 1, degree) : 1;
}

// Of the polynomial whose roots are all the other finite points.
constexpr double coefficient(int points, int point, int exponent) {
  double terms[kMaxPoints] = {1};
  for (int other = 0; other < points - 1; ++other) {
    for (int k = points - 1; k >= 0 && other != point; --k) {
      terms[k] = (k ? terms[k - 1] : 0) - finite_point(points, other) * terms[k];
    }
  }
  return terms[exponent];
}

// Each matrix has a row for each point.
template <int kPoints>
struct InputMatrix {  // B'
  static constexpr int kRows = kPoints, kColumns = kPoints;
  static constexpr float at(int point, int k) { return coefficient(kPoints, point, k); }
};

template <int kPoints, int kResults>
struct OutputMatrix {  // A
  static constexpr int kRows = kPoints, kColumns = kResults;
  static constexpr float at(int point, int k) { return power(kPoints, point, k, kResults - 1); }
};

constexpr float filter_entry(int points, int taps, int point, int k) {
  double entry = power(points, point, k, taps - 1);
  for (int other = 0; other < points - 1 && point < points - 1; ++other) {
    if (other != point) entry /= finite_point(points, point) - finite_point(points, other);
  }
  return entry;
}

template <int kPoints, int kTaps>
struct FilterMatrix {  // G
  static constexpr int kRows = kPoints, kColumns = kTaps;
  static constexpr float at(int point, int k) { return filter_entry(kPoints, kTaps, point, k); }
};

template <class Matrix>
struct Transposed {
  static constexpr int kRows = Matrix::kColumns, kColumns = Matrix::kRows;
  static constexpr float at(int row, int k) { return Matrix::at(k, row); }
};

// Whether this row and the next differ only in signs, as opposite points' rows often do.
template <class Matrix>
constexpr bool starts_pair(int row) {
  bool alike = row % 2 == 1 && row + 2 < Matrix::kRows;
  for (int k = 0; alike && k < Matrix::kColumns; ++k) {
    alike = Matrix::at(row, k) == Matrix::at(row + 1, k) ||
            Matrix::at(row, k) == -Matrix::at(row + 1, k);
  }
  return alike;
}

// With each such pair as half its sum and half its difference, which are half zeros.
template <class Matrix>
struct Halved {
  static constexpr int kRows = Matrix::kRows, kColumns = Matrix::kColumns;
  static constexpr float at(int row, int k) {
    if (starts_pair<Matrix>(row)) return (Matrix::at(row, k) + Matrix::at(row + 1, k)) / 2;
    if (starts_pair<Matrix>(row - 1)) return (Matrix::at(row - 1, k) - Matrix::at(row, k)) / 2;
    return Matrix::at(row, k);
  }
};

template <class Matrix, int kRow = 1>
DUDLEY_INLINE void add_and_subtract_pairs(Vec (&rows)[Matrix::kRows]) {
  if constexpr (starts_pair<Matrix>(kRow)) {
    const Vec sum = rows[kRow] + rows[kRow + 1];
    rows[kRow + 1] = rows[kRow] - rows[kRow + 1], rows[kRow] = sum;
  }
  if constexpr (kRow < Matrix::kRows) add_and_subtract_pairs<Matrix, kRow + 2>(rows);
}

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

template <class Matrix>
struct ToPoints {
  static constexpr int kIn = Matrix::kColumns, kOut = Matrix::kRows;
  static DUDLEY_INLINE void of(Vec (&in)[kIn], Vec (&out)[kOut]) {
    apply<Halved<Matrix>>(in, out);
    add_and_subtract_pairs<Matrix>(out);
  }
};

template <class Matrix>
struct FromPoints {
  static constexpr int kIn = Matrix::kRows, kOut = Matrix::kColumns;
  static DUDLEY_INLINE void of(Vec (&in)[kIn], Vec (&out)[kOut]) {
    add_and_subtract_pairs<Matrix>(in);
    apply<Transposed<Halved<Matrix>>>(in, out);
  }
};

}  // namespace
}  // namespace dudley::cpu

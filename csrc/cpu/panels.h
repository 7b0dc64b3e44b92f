// Multiplies rows by filters, which come as panels of kPanel columns: packed, with a matrix for
// each part, or transformed, with one for each product.
#pragma once

#include "packing.h"
#include "rows.h"

namespace dudley::cpu {
namespace {

template <class Scheme>
struct Panels {
  static constexpr int kSide = Scheme::kSide, kProducts = kSide * kSide;

  const Index depth, matrix = spread(depth * kPanel);
  const Index packed_size = Scheme::kParts * matrix, transformed_size = kProducts * matrix;
  const Index line_size = kSide > 1 ? kSide * matrix : 0;

  void transform(const float* packed, float* out) const {
    if (kSide == 1) __builtin_memcpy(out, packed, depth * kPanel * sizeof(float));
    for (int i = 0; i < kSide; ++i) Scheme::expand(packed, depth, i, out + i * line_size);
  }

  // One panel, transformed a line of points at a time: all its products would not stay in L2.
  void multiply_packed(Planes<const float> rows, Index count, const float* packed, Index columns,
                       float* line, Planes<float> sums) const {
    for (int i = 0; i < kSide; ++i) {
      const float* expanded = Scheme::expand(packed, depth, i, line);
      for (int j = 0; j < kSide; ++j) {
        multiply_plane(rows, count, i * kSide + j, expanded + j * matrix, columns, sums);
      }
    }
  }

  // Several panels, a product at a time, whose rows then stay in the nearest cache.
  void multiply_transformed(Planes<const float> rows, Index count, const float* panels,
                            Index columns, Planes<float> sums) const {
    for (int product = 0; product < kProducts; ++product) {
      for (Index k = 0; k < columns; k += kPanel) {
        const float* b = panels + k / kPanel * transformed_size + product * matrix;
        multiply_plane(rows, count, product, b, columns - k, sums.from(0, k));
      }
    }
  }

  void multiply_plane(Planes<const float> rows, Index count, int product, const float* b,
                      Index columns, Planes<float> sums) const {
    multiply({rows.values + product * rows.plane, rows.stride, 1, b, kPanel,
              sums.values + product * sums.plane, sums.stride, depth, false, matrix},
             count, columns);
  }
};

}  // namespace
}  // namespace dudley::cpu

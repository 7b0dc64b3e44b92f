// Winograd's minimal filtering on the points 0, 1, -1, 2 and infinity: 25 products for each tile.
//
//   y = A' [(G w G') * (B' x B)] A
//
// A strided conv is a stride-1 conv on its phases, which here are the cells. A 4 x 4 stride-2 conv
// so has 2 x 2 taps a cell, and 25 products give 4 x 4 outputs where the direct way takes 64.
#pragma once

#include "direct.h"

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

// Row kRow of the matrix times `in`, without the terms that are zero.
template <class Matrix, int kRow, int kTerms = Matrix::kColumns>
DUDLEY_INLINE Vec combine(const Vec (&in)[Matrix::kColumns]) {
  if constexpr (kTerms == 0) {
    return -Vec{};  // adding -0 is exact, so the compiler drops it
  } else if constexpr (constexpr float factor = Matrix::at(kRow, kTerms - 1); factor == 0) {
    return combine<Matrix, kRow, kTerms - 1>(in);
  } else {
    return combine<Matrix, kRow, kTerms - 1>(in) + factor * in[kTerms - 1];
  }
}

template <class Matrix, int kRow = 0>
DUDLEY_INLINE void apply(const Vec (&in)[Matrix::kColumns], Vec (&out)[Matrix::kRows]) {
  out[kRow] = combine<Matrix, kRow>(in);
  if constexpr (kRow + 1 < Matrix::kRows) apply<Matrix, kRow + 1>(in, out);
}

// M X M', where X[i][j] = read(i, j), handed to write(i, j, value).
template <class Matrix, class Read, class Write>
DUDLEY_INLINE void transform(Read read, Write write) {
  Vec half[Matrix::kRows][Matrix::kColumns], in[Matrix::kColumns], out[Matrix::kRows];
  DUDLEY_UNROLL for (int j = 0; j < Matrix::kColumns; ++j) {
    DUDLEY_UNROLL for (int i = 0; i < Matrix::kColumns; ++i) in[i] = read(i, j);
    apply<Matrix>(in, out);
    DUDLEY_UNROLL for (int i = 0; i < Matrix::kRows; ++i) half[i][j] = out[i];
  }
  DUDLEY_UNROLL for (int i = 0; i < Matrix::kRows; ++i) {
    apply<Matrix>(half[i], out);
    DUDLEY_UNROLL for (int j = 0; j < Matrix::kRows; ++j) write(i, j, out[j]);
  }
}

template <int kTaps, int kStride>
struct Winograd {
  static constexpr int kSide = kPoints, kParts = kTaps * kTaps, kTile = kPoints + 1 - kTaps;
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

  // Where a square of pixels lies in an image: pixel (i, j) is at lines[i] + columns[j], which is
  // negative outside it.
  template <int kSize>
  struct Patch {
    Index lines[kSize], columns[kSize];
    Index ahead;  // to the tile below, or in the next sample: too far a jump for the hardware

    DUDLEY_INLINE Patch(Index sample, Index top, Index left, Index step, Index height, Index width,
                        Index channels) {
      ahead = least(height, kTile * step) * width * channels;
      constexpr Index kOutside = -(Index{1} << 61);
      DUDLEY_UNROLL for (int k = 0; k < kSize; ++k) {
        const Index y = top + k * step, x = left + k * step;
        lines[k] = y < 0 || y >= height ? kOutside : (sample * height + y) * width * channels;
        columns[k] = x < 0 || x >= width ? kOutside : x * channels;
      }
    }
    DUDLEY_INLINE Index at(int i, int j) const { return lines[i] + columns[j]; }
  };

  DUDLEY_INLINE Patch<kSide> input_patch(Site s, int cell) const {
    const Index top = s.y * kTile * kStride + cell / kStride - c.pad_h;
    const Index left = s.x * kTile * kStride + cell % kStride - c.pad_w;
    return {s.sample, top, left, kStride, c.height, c.width, c.in_channels};
  }

  DUDLEY_INLINE Patch<kTile> output_patch(Site s) const {
    return {s.sample, s.y * kTile, s.x * kTile, 1, c.out_height, c.out_width, c.out_channels};
  }

  template <class Matrix, int kSize>
  static DUDLEY_INLINE void to_rows(const float* image, const Patch<kSize>& patch, Span channels,
                                    float* row, Index plane) {
    each_vector(
        channels.count, DUDLEY_LAMBDA(Index k, Index count) {
          const float* source = image + channels.first + k;
          transform<Matrix>(
              DUDLEY_LAMBDA(int i, int j) {
                if (patch.at(i, j) < 0) return Vec{};
                prefetch(source + patch.at(i, j), patch.ahead);
                return load(source + patch.at(i, j), count);
              },
              DUDLEY_LAMBDA(int i, int j, Vec value) {
                store(row + (i * kSide + j) * plane + k, value);
              });
        });
  }

  // Calls write(offset in the image, k, count, value) for the pixels inside it.
  template <class Matrix, int kSize, class Write>
  static DUDLEY_INLINE void from_rows(const float* row, Index plane, const Patch<kSize>& patch,
                                      Span channels, Write write) {
    each_vector(
        channels.count, DUDLEY_LAMBDA(Index k, Index count) {
          transform<Transposed<Matrix>>(
              DUDLEY_LAMBDA(int i, int j) { return load(row + (i * kSide + j) * plane + k); },
              DUDLEY_LAMBDA(int i, int j, Vec value) {
                if (patch.at(i, j) >= 0)
                  write(patch.at(i, j) + channels.first + k, k, count, value);
              });
        });
  }

  void gather(const float* x, Site s, Span channels, float* row, Index plane) const {
    for (int cell = 0; cell < cells(); ++cell) {
      to_rows<InputMatrix>(x, input_patch(s, cell), channels, row + cell * channels.count, plane);
    }
  }

  void scatter(const float* row, Index plane, Site s, Span channels, float* dx) const {
    for (int cell = 0; cell < cells(); ++cell) {
      from_rows<InputMatrix>(
          row + cell * channels.count, plane, input_patch(s, cell), channels,
          DUDLEY_LAMBDA(Index at, Index, Index count, Vec value) {
            store(dx + at, load(dx + at, count) + value, count);
          });
    }
  }

  void emit(const float* row, Index plane, Site s, Span channels, const Epilogue& epilogue,
            float* y) const {
    const Epilogue e = epilogue;  // a copy, which the stores cannot alias
    from_rows<Output>(
        row, plane, output_patch(s), channels,
        DUDLEY_LAMBDA(Index at, Index k, Index count, Vec value) {
          prefetch(y + at, c.out_height * c.out_width * c.out_channels);
          value += bias_of(e, s.sample, channels.first + k, count);
          activate(e, value, y, at, count);
        });
  }

  void absorb(const float* dy, Site s, Span channels, float* row, Index plane) const {
    to_rows<Output>(dy, output_patch(s), channels, row, plane);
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

  static DUDLEY_INLINE void fold(const float* sums, Index plane, Vec (&parts)[kParts]) {
    transform<Transposed<Filter>>(
        DUDLEY_LAMBDA(int i, int j) { return load(sums + (i * kSide + j) * plane); },
        DUDLEY_LAMBDA(int i, int j, Vec value) { parts[i * kTaps + j] = value; });
  }
};

}  // namespace
}  // namespace dudley::cpu

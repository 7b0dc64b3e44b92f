// The products of a layer with a few outputs, whose lanes run along its input's channels.
//
// For each tap, the filters have a line of `pitch` channels for each output.
#pragma once

#include "fingerprints.h"
#include "narrow.h"

namespace dudley::cpu {
namespace {

bool has_few_outputs(const Conv& c) {
  return c.groups == 1 && c.out_channels < least(8, kLanes / 2 + 1) && c.in_channels >= kLanes;
}

__attribute__((noinline)) void multiply_few(const AlongChannels& terms, Index outputs, Index pitch,
                                            const Sums out) {
  constexpr int kRows = least(kTileRows, kLanes);
  if (!out.accumulate) clear(out.values, out.rows * out.width);
  for (Index first = 0; first < out.rows; first += kRows) {
    const float* starts[kRows];
    terms.find_rows(first, out.rows, starts);
    for (Index o = 0; o < outputs; ++o) {
      Vec sums[kLanes] = {};
      for (const Stretch* stretch = terms.stretches; stretch != terms.end; ++stretch) {
        for (Index k = 0; k < terms.length; k += kLanes) {
          terms.lookahead.take_turn();
          const Vec line = load(terms.b + stretch->b + o * pitch + k);
          const Index at = opaque(stretch->a + k);
          DUDLEY_UNROLL for (int row = 0; row < kRows; ++row) {
            sums[row] += load(starts[row] + at) * line;
          }
        }
      }
      const Vec totals = sum_each(sums);
      for (Index row = first; row < least(out.rows, first + kRows); ++row) {
        out.values[row * out.width + o] += totals[row - first];
      }
    }
  }
}

// The weight gradient's, where `out` has a row for each channel.
void multiply_few(const AlongPixels& terms, const List<Stretch>& taps, Index outputs, Index pitch,
                  const Sums out) {
  for (Index o = 0; o < outputs; ++o) {
    const auto delta = DUDLEY_LAMBDA(Index pixel, Index) {
      return terms.b[pixel * out.width + o] - Vec{};
    };
    sum_along_pixels<1>(terms, taps, delta, {out.values + o * pitch, 1, out.rows, out.accumulate});
  }
}

}  // namespace
}  // namespace dudley::cpu

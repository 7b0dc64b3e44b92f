// Looks through filters for the values that only a direct sum treats as PyTorch does.
#pragma once

#include "vectors.h"

namespace dudley::cpu {
namespace {

struct Tally {
  static constexpr std::int32_t kMillion = 0x49800000, kLowDigits = 0xFFFFF;

  Index zeros = 0;
  int large = 0;  // whether any reaches a million, or is not finite
  int fine = 0;   // whether any has more than four binary digits

  Tally(const float* values, Index count, int threads) {
    share(ceil_div(count, kItemFloats), threads, [&](Index item) {
      const Index first = item * kItemFloats, length = least(kItemFloats, count - first);
      Ints nonzero{}, largest{}, digits{};
      each_vector(
          length, DUDLEY_LAMBDA(Index k, Index lanes) {
            const Ints bits = Ints(magnitude(load(values + first + k, lanes)));
            nonzero += bits < 1 ? bits : 1, largest = bits > largest ? bits : largest;
            digits |= bits;
          });
      __atomic_fetch_add(&zeros, length - Index(sum_lanes(__builtin_convertvector(nonzero, Vec))),
                         __ATOMIC_RELAXED);
      __atomic_fetch_or(&large, any_lane(largest >= kMillion), __ATOMIC_RELAXED);
      __atomic_fetch_or(&fine, any_lane(digits & kLowDigits), __ATOMIC_RELAXED);
    });
  }
};

Index weight_size(const Conv& c) {
  return c.out_channels * c.in_channels / c.groups * c.kernel_h * c.kernel_w;
}

bool are_finite(const float* values, Index count) {
  Ints spoilt{};
  each_vector(
      count, DUDLEY_LAMBDA(Index k, Index lanes) {
        spoilt |= Ints(magnitude(load(values + k, lanes))) >= kInfinityBits;
      });
  return !any_lane(spoilt);
}

bool are_finite(const Conv& c, Filters w) {
  return are_finite(w.v, weight_size(c)) && (!w.scale || are_finite(w.scale, c.out_channels));
}

// Whether only equal windows give equal results. Pruned or masked filters ignore part of a window,
// and small whole numbers cancel exactly. Random weights have a zero in some millions.
bool are_generic(const Conv& c, Filters w, int threads) {
  const Index count = weight_size(c);
  const Tally v(w.v, count, threads);
  const Tally scales(w.scale, w.scale ? c.out_channels : 0, threads);
  return v.fine && v.zeros < 8 + (count >> 20) && !scales.zeros && !v.large && !scales.large;
}

}  // namespace
}  // namespace dudley::cpu

// Looks through filters for the values that only a direct sum treats as PyTorch does.
#pragma once

#include "vectors.h"

namespace dudley::cpu {
namespace {

// Threads may add to one at the same time.
struct Tally {
  static constexpr std::int32_t kMillion = 0x49800000, kLowDigits = 0xFFFFF;

  Index seen = 0, zeros = 0;
  int large = 0;  // whether any reaches a million, or is not finite
  int fine = 0;   // whether any has more than four binary digits

  // `count` runs of `length` values, `step` apart.
  void add(const float* first, Index length, Index count = 1, Index step = 0) {
    Ints nonzero{}, largest{}, digits{};
    for (Index run = 0; run < count; ++run, first += step) {
      each_vector(
          length, DUDLEY_LAMBDA(Index k, Index lanes) {
            const Ints bits = Ints(magnitude(load(first + k, lanes)));
            nonzero += bits < 1 ? bits : 1, largest = bits > largest ? bits : largest;
            digits |= bits;
          });
    }
    Index found = length * count;
    for (int lane = 0; lane < kLanes; ++lane) found -= nonzero[lane];
    __atomic_fetch_add(&seen, length * count, __ATOMIC_RELAXED);
    if (found) __atomic_fetch_add(&zeros, found, __ATOMIC_RELAXED);
    if (any_lane(largest >= kMillion)) __atomic_store_n(&large, 1, __ATOMIC_RELAXED);
    if (any_lane(digits & kLowDigits)) __atomic_store_n(&fine, 1, __ATOMIC_RELAXED);
  }

  static Tally of(const float* values, Index count, int threads) {
    Tally all;
    share(ceil_div(count, kItemFloats), threads, [&](Index item) {
      all.add(values + item * kItemFloats, part(item, kItemFloats, count).count);
    });
    return all;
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
bool are_generic(const Conv& c, Filters w, const Tally& v) {
  const Tally scales = Tally::of(w.scale, w.scale ? c.out_channels : 0, 1);
  const bool few_zeros = v.zeros < 8 + (weight_size(c) >> 20);
  return v.fine && few_zeros && !scales.zeros && !v.large && !scales.large;
}

}  // namespace
}  // namespace dudley::cpu

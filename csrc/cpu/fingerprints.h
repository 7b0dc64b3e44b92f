// Ways to find equal pixels. Fingerprints only say where to look: what is called equal has been
// compared in full.
#pragma once

#include "simd.h"

namespace dudley::cpu {
namespace {

using Word = std::uint32_t;
using Words = Word __attribute__((vector_size(4 * kLanes)));

DUDLEY_INLINE Word bits_of(float value) {
  Word bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

constexpr float kFade = -0.9973f;

// A weighted sum of the first `width` floats of each of `count` pixels, `step` apart. It writes
// whole vectors.
void fingerprint(const float* first_pixel, Index step, Index count, Index width, float* out) {
  Vec weights;
  for (int lane = 0; lane < kLanes; ++lane) weights[lane] = 1 / (lane + 2.718282f);
  for (Index first = 0; first < count; first += kLanes) {
    Vec sums[kLanes] = {};
    each_vector(
        width, DUDLEY_LAMBDA(Index k, Index lanes) {
          Index at = first * step + k;
          DUDLEY_UNROLL for (int row = 0; row < kLanes; ++row, at = opaque(at + step)) {
            if (first + row >= count) break;
            prefetch(first_pixel, at + 4 * kLanes * step);
            sums[row] = sums[row] * kFade + load(first_pixel + at, lanes);
          }
        });
    DUDLEY_UNROLL for (Vec& sum : sums) sum *= weights;
    store(out + first, sum_each(sums) + 0.f);  // which turns -0 into 0
  }
}

// The same kind of sum, for consecutive pixels of `width` planes.
void fingerprint_planes(const float* first_pixel, Index plane, Index count, Index width,
                        float* out) {
  for (Index first = 0; first < count; first += kLanes) {
    Vec sum{};
    for (Index k = 0; k < width; ++k) {
      sum = sum * (0.61f * kFade) + load(first_pixel + k * plane + first, count - first);
    }
    store(out + first, sum + 0.f);
  }
}

// Without `b`, whether `a` is all zeros.
DUDLEY_INLINE bool are_equal(const float* a, const float* b, Index width) {
  Ints differ{};
  each_vector(
      width, DUDLEY_LAMBDA(Index k, Index count) {
        differ |= load(a + k, count) != (b ? load(b + k, count) : Vec{});
      });
  return !any_lane(differ);
}

// An open-addressed set of items, which it knows by their numbers.
struct Seen {
  static constexpr int kMaxProbes = 32;
  static constexpr Index kCrowded = -1;

  static int bits_for(Index items) { return 66 - __builtin_clzll(most(1, items - 1)); }

  Word* const slots;
  const int bits;

  Seen(void* memory, Index items) : slots(static_cast<Word*>(memory)), bits(bits_for(items)) {
    __builtin_memset(slots, 0, sizeof(Word) << bits);
  }

  // The first item that equals this one, which may be itself.
  template <class Equals>
  DUDLEY_INLINE Index first_like(Index item, Word key, Equals equals) const {
    Index slot = key * 0x9E3779B97F4A7C15ull >> (64 - bits);
    for (int probe = 0; probe < kMaxProbes; ++probe, slot = (slot + 1) & ((Index{1} << bits) - 1)) {
      if (!slots[slot]) return slots[slot] = item + 1, item;
      if (equals(slots[slot] - 1)) return slots[slot] - 1;
    }
    return kCrowded;
  }
};

}  // namespace
}  // namespace dudley::cpu

// Bias, LeakyReLU and masks, applied to a vector on its way to memory.
#pragma once

#include "simd.h"

namespace dudley::cpu {
namespace {

// Masks hold a byte a value. Compilers turn a plain conversion of bytes into scalar code.
template <int... kLane>
DUDLEY_INLINE Ints load_mask(const std::uint8_t* mask, std::integer_sequence<int, kLane...>) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  std::int32_t words[kLanes / 4];
  __builtin_memcpy(words, mask, kLanes);
  Ints spread_words = Ints{} + words[0];
  DUDLEY_UNROLL for (int word = 1; word < kLanes / 4; ++word) {
    spread_words = Ints{(kLane / 4)...} == word ? Ints{} + words[word] : spread_words;
  }
  return (spread_words & Ints{(1 << 8 * (kLane % 4))...}) != 0;
}

template <int... kLane>
DUDLEY_INLINE void store_mask(std::uint8_t* mask, Ints on, std::integer_sequence<int, kLane...>) {
  Ints words = on & Ints{(1 << 8 * (kLane % 4))...};
  words |= DUDLEY_PICK(words, words, (kLane ^ 1)...);
  words |= DUDLEY_PICK(words, words, (kLane ^ 2)...);
  words = DUDLEY_PICK(words, words, (4 * kLane % kLanes)...);
  __builtin_memcpy(mask, &words, kLanes);
}

DUDLEY_INLINE Vec bias_of(const Epilogue& e, Index sample, Index channel, Index count) {
  if (!e.bias) return Vec{};
  const Vec bias = load(e.bias + channel, count);
  return e.sample_scale ? bias * e.sample_scale[sample] : bias;
}

__attribute__((noinline)) void activate_few(const Epilogue& e, Vec value, float* out, Index at,
                                            Index count) {
  for (Index lane = 0; lane < count; ++lane, ++at) {
    const bool on = e.mask ? e.mask[at] : (e.signs ? e.signs[at] : value[lane]) > 0;
    out[at] = on || !e.activates ? value[lane] : value[lane] * e.slope;
    if (e.kept_mask) e.kept_mask[at] = on;
  }
}

// Stores the first `count` lanes at out[at].
DUDLEY_INLINE void activate(const Epilogue& e, Vec value, float* out, Index at, Index count) {
  if (count < kLanes) return activate_few(e, value, out, at, count);
  if (e.activates) {
    const Ints on =
        e.mask ? load_mask(e.mask + at, Lanes{}) : (e.signs ? load(e.signs + at) : value) > 0;
    if (e.kept_mask) store_mask(e.kept_mask + at, on, Lanes{});
    value = on ? value : value * e.slope;
  }
  store(out + at, value);
}

}  // namespace
}  // namespace dudley::cpu

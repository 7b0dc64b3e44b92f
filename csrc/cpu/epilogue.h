// Bias, LeakyReLU and masks, applied to a vector on its way to memory.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <type_traits>

#include "simd.h"

namespace dudley::cpu {
namespace {

// Masks hold a byte a value. Compilers turn a plain conversion of bytes into scalar code.
#if DUDLEY_LANES == 8 && defined(__AVX2__)
DUDLEY_INLINE Ints load_mask(const std::uint8_t* mask, Lanes) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(mask)))) != 0;
}

struct BytesOfBits {
  std::uint8_t of[256][8] = {};
  constexpr BytesOfBits() {
    for (int k = 0; k < 256 * 8; ++k) of[k / 8][k % 8] = k / 8 >> k % 8 & 1;
  }
};

DUDLEY_INLINE void store_mask(std::uint8_t* mask, Ints on, Lanes) {
  static constexpr BytesOfBits kBytes;
  __builtin_memcpy(mask, kBytes.of[unsigned(_mm256_movemask_ps(__m256(on)))], kLanes);
}
#else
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
#endif

DUDLEY_INLINE Vec bias_of(const Epilogue& e, Index sample, Index channel, Index count) {
  if (!e.bias) return Vec{};
  const Vec bias = load(e.bias + channel, count);
  return e.sample_scale ? bias * e.sample_scale[sample] : bias;
}

// As in PyTorch, a NaN passes ReLU, and takes LeakyReLU's slope.
DUDLEY_INLINE Ints passes(const Epilogue& e, Vec signs) {
  return (signs == signs ? signs : Vec{} + (e.slope == 0 ? 1.f : 0.f)) > 0;
}

// ReLU selects, because a product with zero would turn an infinity into NaN.
DUDLEY_INLINE Vec gated(const Epilogue& e, Ints on, Vec value) {
  return on ? value : Vec(Ints(value * e.slope) & (Vec{} + e.slope != 0));
}

__attribute__((noinline)) void activate_few(const Epilogue e, Vec value, float* out, Index at,
                                            Index count) {
  if (e.addend) value += load_few(e.addend + at, count);
  Ints on = passes(e, e.signs ? load_few(e.signs + at, count) : value);
  for (Index lane = 0; lane < count && e.mask; ++lane) on[lane] = e.mask[at + lane];
  store_few(out + at, e.activates ? gated(e, on, value) : value, count);
  for (Index lane = 0; lane < count && e.kept_mask; ++lane) e.kept_mask[at + lane] = on[lane] != 0;
}

// What decides where the slope applies. Each kind has its own code, without a branch a vector.
struct NoGate {};
struct OwnSigns {};
struct GivenMask {};
struct GivenSigns {};
struct LaneByLane {};  // any of these, for less than a vector

template <class Work>
DUDLEY_INLINE void with_gate(const Epilogue& e, Work work) {
  if (!e.activates) return work(NoGate{});
  if (e.mask) return work(GivenMask{});
  if (e.signs) return work(GivenSigns{});
  work(OwnSigns{});
}

// `each_vector`, calling work(gate, k, count).
template <class Work>
DUDLEY_INLINE void each_gated_vector(const Epilogue& e, Index floats, Work work) {
  const Index whole = floats / kLanes * kLanes;
  with_gate(
      e, DUDLEY_LAMBDA(auto gate) {
        for (Index k = 0; k < whole; k += kLanes) work(gate, k, kLanes);
      });
  if (whole < floats) work(LaneByLane{}, whole, floats - whole);
}

// Stores the first `count` lanes at out[at].
template <class Gate>
DUDLEY_INLINE void activate(Gate, const Epilogue& e, Vec value, float* out, Index at, Index count) {
  if constexpr (std::is_same_v<Gate, LaneByLane>) return activate_few(e, value, out, at, count);
  Ints on = ~Ints{};
  if constexpr (std::is_same_v<Gate, GivenMask> || std::is_same_v<Gate, GivenSigns>) {
    if (e.addend) value += load(e.addend + at);
  }
  if constexpr (std::is_same_v<Gate, GivenMask>) on = load_mask(e.mask + at, Lanes{});
  if constexpr (std::is_same_v<Gate, GivenSigns>) on = passes(e, load(e.signs + at));
  if constexpr (std::is_same_v<Gate, OwnSigns>) on = passes(e, value);
  store(out + at, std::is_same_v<Gate, NoGate> ? value : gated(e, on, value));
  if constexpr (std::is_same_v<Gate, OwnSigns>) {
    if (e.kept_mask) store_mask(e.kept_mask + at, on, Lanes{});
  }
}

// The whole epilogue, for some channels of the pixel at out[start]. It reads whole vectors.
DUDLEY_INLINE void finish_pixel(const Epilogue& e, const float* sums, Index sample, Span channels,
                                float* out, Index start) {
  each_gated_vector(
      e, channels.count, DUDLEY_LAMBDA(auto gate, Index k, Index count) {
        const Index channel = channels.first + k;
        activate(gate, e, load(sums + k) + bias_of(e, sample, channel, count), out, start + channel,
                 count);
      });
}

// Prefetches what `activate` will touch.
template <class Gate>
DUDLEY_INLINE void prepare_store(Gate, const Epilogue& e, const float* out, Index at) {
  prefetch(out, at);
  if constexpr (std::is_same_v<Gate, GivenMask>) prefetch(e.mask, at);
  if constexpr (std::is_same_v<Gate, GivenSigns>) prefetch(e.signs, at);
  if constexpr (std::is_same_v<Gate, OwnSigns>) {
    if (e.kept_mask) prefetch(e.kept_mask, at);
  }
}

// Applies the epilogue's gate to values[first] and on, into the same places of `out`.
void activate_run(const Epilogue e, const float* values, float* out, Index first, Index floats) {
  each_gated_vector(
      e, floats, DUDLEY_LAMBDA(auto gate, Index k, Index count) {
        activate(gate, e, load(values + first + k, count), out, first + k, count);
      });
}

}  // namespace
}  // namespace dudley::cpu

// Bias, LeakyReLU and masks, applied to a vector on its way to memory.
#pragma once

#include <type_traits>

#include "simd.h"

namespace dudley::cpu {
namespace {

// Masks hold a byte a value. Compilers turn a plain conversion of bytes into scalar code.
#if defined(DUDLEY_AVX512)
DUDLEY_INLINE Ints load_mask(const std::uint8_t* mask, Index count) {
  const __m128i bytes = _mm_maskz_loadu_epi8(first_lanes(least(count, kLanes)), mask);
  return Ints(_mm512_maskz_cvtepu8_epi32(0xFFFF, bytes)) != 0;
}

DUDLEY_INLINE void store_mask(std::uint8_t* mask, Ints on, Index count) {
  _mm512_mask_cvtepi32_storeu_epi8(mask, first_lanes(least(count, kLanes)), __m512i(on & 1));
}
#else
#if defined(DUDLEY_AVX2)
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

DUDLEY_INLINE Ints load_mask(const std::uint8_t* mask, Index count) {
  if (count >= kLanes) return load_mask(mask, Lanes{});
  Ints on{};
  for (Index lane = 0; lane < count; ++lane) on[lane] = mask[lane];
  return on;
}

DUDLEY_INLINE void store_mask(std::uint8_t* mask, Ints on, Index count) {
  if (count >= kLanes) return store_mask(mask, on, Lanes{});
  for (Index lane = 0; lane < count; ++lane) mask[lane] = on[lane] != 0;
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

// What decides where the slope applies. Each kind has its own code, without a branch a vector.
struct NoGate {};
struct OwnSigns {};
struct GivenMask {};
struct GivenSigns {};

template <class Work>
DUDLEY_INLINE void with_gate(const Epilogue& e, Work work) {
  if (!e.activates) return work(NoGate{});
  if (e.mask) return work(GivenMask{});
  if (e.signs) return work(GivenSigns{});
  work(OwnSigns{});
}

// Stores the first `count` lanes at out[at].
template <class Gate>
DUDLEY_INLINE void activate(Gate, const Epilogue& e, Vec value, float* out, Index at, Index count) {
  Ints on = ~Ints{};
  if (!std::is_same_v<Gate, OwnSigns> && e.addend) value += load(e.addend + at, count);
  if constexpr (std::is_same_v<Gate, GivenMask>) on = load_mask(e.mask + at, count);
  if constexpr (std::is_same_v<Gate, GivenSigns>) on = passes(e, load(e.signs + at, count));
  if constexpr (std::is_same_v<Gate, OwnSigns>) on = passes(e, value);
  store(out + at, std::is_same_v<Gate, NoGate> ? value : gated(e, on, value), count);
  if constexpr (std::is_same_v<Gate, OwnSigns>) {
    if (e.kept_mask) store_mask(e.kept_mask + at, on, count);
  }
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
  with_gate(
      e, DUDLEY_LAMBDA(auto gate) {
        each_vector(
            floats, DUDLEY_LAMBDA(Index k, Index count) {
              activate(gate, e, load(values + first + k, count), out, first + k, count);
            });
      });
}

// For the samples from `first` on, of `size` values each.
Epilogue from_sample(Epilogue e, Index first, Index size) {
  const auto advance = [](auto*& pointer, Index by) { pointer += pointer ? by : 0; };
  advance(e.sample_scale, first), advance(e.mask, first * size), advance(e.signs, first * size);
  advance(e.kept_mask, first * size), advance(e.addend, first * size);
  return e;
}

}  // namespace
}  // namespace dudley::cpu

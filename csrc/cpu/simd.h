// Vectors of DUDLEY_LANES floats, in the compiler's portable notation.
//
// Everything here and in the headers that use it has internal linkage and avoids the standard
// library's functions. Otherwise the linker could hand an AVX-512 copy to code for older CPUs.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <utility>

#include "kernels.h"

// The instructions that notation lacks. The sanitizers would not see their reads and writes.
#if defined(__SANITIZE_ADDRESS__)
#elif DUDLEY_LANES == 16 && defined(__AVX512BW__) && defined(__AVX512VL__)
#define DUDLEY_AVX512
#elif DUDLEY_LANES == 8 && defined(__AVX2__)
#define DUDLEY_AVX2
#endif

#define DUDLEY_INLINE inline __attribute__((always_inline))
#define DUDLEY_UNROLL _Pragma("GCC unroll 16")
#define DUDLEY_LAMBDA(...) [&](__VA_ARGS__) __attribute__((always_inline))
#ifdef __clang__
#define DUDLEY_PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define DUDLEY_PICK(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

namespace dudley::cpu {
namespace {

constexpr int kLanes = DUDLEY_LANES;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

// Some consecutive channels, filters or pixels.
struct Span {
  Index first, count;

  Index end() const { return first + count; }
  bool holds(Index index) const { return index >= first && index < end(); }
};

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The part `index` of `total` things, cut into parts of `size`.
constexpr Span part(Index index, Index size, Index total) {
  return {index * size, least(size, total - index * size)};
}

// Those of `count` places, from `first` and `spacing` apart, that lie in [0, size).
DUDLEY_INLINE Span within(Index size, Index first, Index count, Index spacing = 1) {
  const Index low = first < 0 ? ceil_div(-first, spacing) : 0;
  const bool fits = first + (count - 1) * spacing < size;
  const Index high = fits ? count : ceil_div(size - first, spacing);
  return low < high ? Span{low, high - low} : Span{0, 0};
}

// At least `floats`, and an odd number of cache lines, so that rows fall on different cache sets.
constexpr Index spread(Index floats) { return (ceil_div(floats, 16) | 1) * 16; }

DUDLEY_INLINE Vec load(const float* source) {
  Vec value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

DUDLEY_INLINE void store(float* target, Vec value) {
  __builtin_memcpy(target, &value, sizeof value);
}

#if defined(DUDLEY_AVX512)
DUDLEY_INLINE __mmask16 first_lanes(Index count) { return (1u << count) - 1; }

DUDLEY_INLINE Vec load_few(const float* source, Index count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), source);
}

DUDLEY_INLINE void store_few(float* target, Vec value, Index count) {
  _mm512_mask_storeu_ps(target, first_lanes(count), value);
}
#elif defined(DUDLEY_AVX2)
DUDLEY_INLINE __m256i first_lanes(Index count) {
  return __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < std::int32_t(count));
}

DUDLEY_INLINE Vec load_few(const float* source, Index count) {
  return _mm256_maskload_ps(source, first_lanes(count));
}

DUDLEY_INLINE void store_few(float* target, Vec value, Index count) {
  _mm256_maskstore_ps(target, first_lanes(count), value);
}
#else
__attribute__((noinline)) Vec load_few(const float* source, Index count) {
  float lanes[kLanes] = {};
  for (Index lane = 0; lane < count; ++lane) lanes[lane] = source[lane];
  return load(lanes);
}

__attribute__((noinline)) void store_few(float* target, Vec value, Index count) {
  for (Index lane = 0; lane < count; ++lane) target[lane] = value[lane];
}
#endif

// The first `count` lanes; any others are zero.
DUDLEY_INLINE Vec load(const float* source, Index count) {
  return __builtin_expect(count >= kLanes, 1) ? load(source) : load_few(source, count);
}

DUDLEY_INLINE void store(float* target, Vec value, Index count) {
  __builtin_expect(count >= kLanes, 1) ? store(target, value) : store_few(target, value, count);
}

// Fetches values[at] into L2, or into L1 for a store that is soon to come. That may be past the
// end, which does no harm.
constexpr bool kForStore = true;
template <bool kStores = false, class T>
DUDLEY_INLINE void prefetch(const T* values, Index at) {
  const auto address = reinterpret_cast<std::uintptr_t>(values) + at * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), kStores, kStores ? 3 : 2);
}

// `value`, of which the compiler then knows nothing. In a loop, this keeps it from computing dozens
// of addresses beforehand, for which it has no registers.
template <class T>
DUDLEY_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Calls work(k, count) for each vector. A constant count keeps the full ones free of calls.
template <class Work>
DUDLEY_INLINE void each_vector(Index floats, Work work) {
  Index k = 0;
  for (; k + kLanes <= floats; k += kLanes) work(k, kLanes);
  if (k < floats) work(k, floats - k);
}

DUDLEY_INLINE void clear(float* target, Index floats) {
  __builtin_memset(target, 0, floats * sizeof(float));
}

DUDLEY_INLINE void add_to(float* target, const float* source, Index floats) {
  each_vector(
      floats, DUDLEY_LAMBDA(Index k, Index count) {
        store(target + k, load(target + k, count) + load(source + k, count), count);
      });
}

template <int kBlock, int... kLane>
DUDLEY_INLINE float sum_lanes(Vec value, std::integer_sequence<int, kLane...> lanes) {
  value += DUDLEY_PICK(value, value, (kLane ^ kBlock)...);
  if constexpr (kBlock > 1) return sum_lanes<kBlock / 2>(value, lanes);
  return value[0];
}

DUDLEY_INLINE float sum_lanes(Vec value) { return sum_lanes<kLanes / 2>(value, Lanes{}); }

constexpr std::int32_t kInfinityBits = 0x7F800000;

DUDLEY_INLINE Vec magnitude(Vec value) { return Vec(Ints(value) & 0x7FFFFFFF); }

template <int kBlock, int... kLane>
DUDLEY_INLINE bool any_lane(Ints bits, std::integer_sequence<int, kLane...> lanes) {
  bits |= DUDLEY_PICK(bits, bits, (kLane ^ kBlock)...);
  if constexpr (kBlock > 1) return any_lane<kBlock / 2>(bits, lanes);
  return bits[0];
}

DUDLEY_INLINE bool any_lane(Ints bits) {
#if defined(DUDLEY_AVX512)
  return _mm512_test_epi32_mask(__m512i(bits), __m512i(bits));
#elif defined(DUDLEY_AVX2)
  return !_mm256_testz_si256(__m256i(bits), __m256i(bits));
#else
  return any_lane<kLanes / 2>(bits, Lanes{});
#endif
}

// Between two rows, swaps the off-diagonal blocks of kBlock lanes.
template <int kBlock, int... kLane>
DUDLEY_INLINE void swap_blocks(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
  const Vec low = DUDLEY_PICK(a, b, (kLane & kBlock ? kLanes + kLane - kBlock : kLane)...);
  b = DUDLEY_PICK(a, b, (kLane & kBlock ? kLanes + kLane : kLane + kBlock)...);
  a = low;
}

// Halves the rows, until lane k of the first is the sum of row k. All are summed in one order.
template <int kBlock = kLanes / 2>
DUDLEY_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
  DUDLEY_UNROLL for (int row = 0; row < kBlock; ++row) {
    swap_blocks<kBlock>(rows[row], rows[row + kBlock], Lanes{});
    rows[row] += rows[row + kBlock];
  }
  if constexpr (kBlock > 1) return sum_each<kBlock / 2>(rows);
  return rows[0];
}

template <int kBlock = kLanes / 2>
DUDLEY_INLINE void transpose(Vec (&rows)[kLanes]) {
  DUDLEY_UNROLL for (int row = 0; row < kLanes; ++row) {
    if (!(row & kBlock)) swap_blocks<kBlock>(rows[row], rows[row | kBlock], Lanes{});
  }
  if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
}

}  // namespace
}  // namespace dudley::cpu

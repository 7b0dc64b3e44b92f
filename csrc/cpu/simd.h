// Vectors of DUDLEY_LANES floats, in the compiler's portable notation.
//
// Everything here and in the headers that use it has internal linkage and avoids the standard
// library's functions. Otherwise the linker could hand an AVX-512 copy to code for older CPUs.
#pragma once

#include <utility>

#include "kernels.h"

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
};

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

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

__attribute__((noinline)) Vec load_few(const float* source, Index count) {
  float lanes[kLanes] = {};
  for (Index lane = 0; lane < count; ++lane) lanes[lane] = source[lane];
  return load(lanes);
}

__attribute__((noinline)) void store_few(float* target, Vec value, Index count) {
  for (Index lane = 0; lane < count; ++lane) target[lane] = value[lane];
}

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

DUDLEY_INLINE void add_to(float* target, const float* source, Index count) {
  using Quad = float __attribute__((vector_size(16), aligned(4), may_alias));
  Index k = 0;
  for (; k + kLanes <= count; k += kLanes) store(target + k, load(target + k) + load(source + k));
  if (k == count) return;
  for (; k + 4 <= count; k += 4) {
    *reinterpret_cast<Quad*>(target + k) += *reinterpret_cast<const Quad*>(source + k);
  }
  DUDLEY_UNROLL for (int rest = 0; rest < 3; ++rest) {
    if (k + rest < count) target[k + rest] += source[k + rest];
  }
}

// Adds `factor` times the sum of some rows to `target`. The rows are read in whole vectors.
void add_rows(const float* rows, Index stride, Index count, float factor, float* target,
              Index width) {
  for (Index k = 0; k < width; k += kLanes) {
    Vec even{}, odd{};
    Index row = 0;
    for (; row + 1 < count; row += 2) {
      even += load(rows + row * stride + k), odd += load(rows + (row + 1) * stride + k);
    }
    if (row < count) even += load(rows + row * stride + k);
    store(target + k, load(target + k, width - k) + factor * (even + odd), width - k);
  }
}

DUDLEY_INLINE float sum_lanes(Vec value) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += value[lane];
  return total;
}

constexpr std::int32_t kInfinityBits = 0x7F800000;

DUDLEY_INLINE Vec magnitude(Vec value) { return Vec(Ints(value) & 0x7FFFFFFF); }

template <int kBlock, int... kLane>
DUDLEY_INLINE bool any_lane(Ints bits, std::integer_sequence<int, kLane...> lanes) {
  bits |= DUDLEY_PICK(bits, bits, (kLane ^ kBlock)...);
  if constexpr (kBlock > 1) return any_lane<kBlock / 2>(bits, lanes);
  return bits[0];
}

DUDLEY_INLINE bool any_lane(Ints bits) { return any_lane<kLanes / 2>(bits, Lanes{}); }

// Between two rows, swaps the off-diagonal blocks of kBlock lanes.
template <int kBlock, int... kLane>
DUDLEY_INLINE void swap_blocks(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
  const Vec low = DUDLEY_PICK(a, b, (kLane & kBlock ? kLanes + kLane - kBlock : kLane)...);
  b = DUDLEY_PICK(a, b, (kLane & kBlock ? kLanes + kLane : kLane + kBlock)...);
  a = low;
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

// Fetches what the next steps will read or write, a few cache lines at a time, during the products.
//
// Those leave the memory idle, and the transforms between them would otherwise wait for it.
#pragma once

#include "images.h"

namespace dudley::cpu {
namespace {

class Lookahead {
 public:
  static constexpr Index kMostLines = 1 << 14, kMostAtOnce = 16;
  static constexpr Index kFloats = 2 * (kMostLines + kMostAtOnce);

  explicit Lookahead(float* memory) : lines(reinterpret_cast<std::uintptr_t*>(memory)) {}

  // `count` runs of `length` values, `step` apart.
  template <class T>
  void add(const T* first, Index length, Index count = 1, Index step = 0) {
    using Addresses = std::uintptr_t __attribute__((vector_size(sizeof(Vec))));
    constexpr int kEach = sizeof(Addresses) / sizeof(std::uintptr_t);
    Addresses offsets;
    for (int k = 0; k < kEach; ++k) offsets[k] = 64 * k;
    if (step == length) length *= count, count = 1;
    std::uintptr_t start = reinterpret_cast<std::uintptr_t>(first), *out = end;
    const Index skew = step * sizeof(T) % 64 ? 60 : start % 64;
    const Index each = least(ceil_div(skew + length * sizeof(T), 64), lines + kMostLines - out);
    for (; count > 0 && each > 0 && out + each <= lines + kMostLines; --count, out += each) {
      for (Index k = 0; k < each; k += kEach) {
        const Addresses some = offsets + (start + 64 * k);
        __builtin_memcpy(out + k, &some, sizeof some);
      }
      start += step * sizeof(T);
    }
    end = out;
  }

  // This region of each of some samples.
  template <class T>
  void add(const T* values, const Images& images, const Region& region, Index samples) {
    const Region r = region.inside(images);
    if (!values || !r.pixels()) return;
    const bool whole_lines = r.columns.count == images.width;
    for (Index sample = r.sample; sample < r.sample + samples; ++sample) {
      const T* corner = values + images.at(sample, r.lines.first, r.columns.first, r.channels.first);
      for (Index i = 0; i < (whole_lines ? 1 : r.lines.count); ++i) {
        const Index pixels = whole_lines ? r.pixels() : r.columns.count;
        const T* first = corner + i * images.width * images.pixel_step;
        images.planar ? add(first, pixels, r.channels.count, images.pixels)
                      : add(first, r.channels.count, pixels, images.channels);
      }
    }
  }

  void clear() { next = end = lines; }

  void spread_over(Index turns) {
    at_once = least(kMostAtOnce, ceil_div(end - next, most(1, turns)));
    for (Index k = 0; k < at_once; ++k) end[k] = end[-1];
  }

  DUDLEY_INLINE void take_turn() {
    if (next >= end) return;
    const std::uintptr_t *line = next, *last = next += at_once;
    for (; line != last; ++line) __builtin_prefetch(reinterpret_cast<const void*>(*line), 0, 2);
  }

 private:
  std::uintptr_t* const lines;
  std::uintptr_t *next = lines, *end = lines;
  Index at_once = 0;
};

}  // namespace
}  // namespace dudley::cpu

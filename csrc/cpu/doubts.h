// Sums a result again, directly, where Winograd's forward pass leaves it in doubt.
//
// Its rounding is in proportion to the largest result of a tile, and a wrong sign before an
// activation changes the gradients by far more than itself. An infinity spoils the whole tile.
#pragma once

#include "direct.h"
#include "repeats.h"
#include "vectors.h"

namespace dudley::cpu {
namespace {

// Of one tile, with a lane for each filter.
struct Doubt {
  static constexpr float kShare = 0x1p-16f;  // of the largest result

  Ints largest{};  // as bits, in whose order NaN comes last
  Vec smallest = Vec{} + __FLT_MAX__;

  DUDLEY_INLINE void rounds_with(Vec value) {
    const Ints bits = Ints(magnitude(value));
    largest = largest > bits ? largest : bits;
  }
  DUDLEY_INLINE void needs_sign_of(Vec value) {
    smallest = smallest < magnitude(value) ? smallest : magnitude(value);
  }
  DUDLEY_INLINE Ints covers(Vec value) const {
    return (magnitude(value) < Vec(largest) * kShare) | (largest >= kInfinityBits);
  }
  DUDLEY_INLINE bool arises() const { return any_lane(covers(smallest)); }
};

struct DirectSums {
  const Conv& c;
  const float* x;
  Filters w;
  const Repeats* repeats;

  // Zeros and repeats are overwritten anyway.
  bool stands(Site pixel, Index group) const {
    const Repeats& found = repeats[pixel.sample * c.groups + group];
    if (found.verdict != Repeats::kLabelled) return found.verdict == Repeats::kNone;
    return found.labels[pixel.y * c.out_width + pixel.x] == Repeats::kUnique;
  }

  // Stores a pixel's `values` again, with the doubtful ones replaced.
  void settle(Site pixel, Span filters, Vec values, Ints doubtful, const Epilogue& e,
              float* y) const {
    const Index group = filters.first / (c.out_channels / c.groups);
    if (!any_lane(doubtful) || !stands(pixel, group)) return;
    constexpr Index kChannels = 32, kMaxTaps = 16;
    const Index inputs = c.in_channels / c.groups, taps = c.kernel_h * c.kernel_w;
    double sums[kLanes] = {};
    for (Index channel = 0; channel < inputs; channel += kChannels) {
      float window[kChannels * kMaxTaps];
      const Index count = least(kChannels, inputs - channel);
      copy_window(pixel, {group * inputs + channel, count}, window);
      for (Index lane = 0; lane < filters.count; ++lane) {
        const float* filter = w.v + ((filters.first + lane) * inputs + channel) * taps;
        if (doubtful[lane]) sums[lane] += dot(filter, window, count * taps);
      }
    }
    const Vec bias = bias_of(e, pixel.sample, filters.first, filters.count);
    for (Index lane = 0; lane < filters.count; ++lane) {
      const float scale = w.scale ? w.scale[filters.first + lane] : 1;
      if (doubtful[lane]) values[lane] = sums[lane] * scale + bias[lane];
    }
    activate_few(e, values, y, Direct{c}.pixel(pixel) + filters.first, filters.count);
  }

  // In a filter's own order.
  void copy_window(Site pixel, Span channels, float* out) const {
    const Index taps = c.kernel_h * c.kernel_w;
    const auto copy = DUDLEY_LAMBDA(Index column, Index at, Index length) {
      for (Index tap = column / channels.count; length > 0; ++tap, length -= channels.count) {
        for (Index k = 0; k < channels.count; ++k) out[k * taps + tap] = at < 0 ? 0 : x[at++];
      }
    };
    Direct{c}.each_run(pixel, channels, copy, copy);
  }
};

}  // namespace
}  // namespace dudley::cpu

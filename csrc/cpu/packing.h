// Moves filters between their own layout and that of the products, a slice of a panel at a time.
//
// Packed, that is [tap][source channel][result channel], with a matrix for each tap.
#pragma once

#include "tiling.h"

namespace dudley::cpu {
namespace {

struct Packing {
  const Tiling& t;
  const Index length = t.taps * t.c.in_channels / t.c.groups;  // of a filter
  const Index size = t.taps * t.matrix;

  void pack(Filters w, Index group, Index slice, Index panel, float* packed) const {
    const Span sources = t.slice_of(group, slice), results = t.panel_of(group, panel);
    if (const Index taps = t.taps, matrix = t.matrix; t.narrow || t.few) {
      if (t.few) clear(packed, size);
      return each_by_lane(sources, [&](Index filter, Index at, Index place) {
        const float scale = w.scale ? w.scale[filter] : 1;
        for (Index tap = 0; tap < taps; ++tap) packed[place + tap * matrix] = w.v[at + tap] * scale;
      });
    }
    if (!t.backward) return pack_forward(w, results, {slice * t.slice, sources.count}, packed);
    const Span channels{panel * t.panel, results.count};
    if (t.taps == 1) return copy_backward(w, sources, channels, packed);
    if (t.taps <= kLanes / 4) return pack_backward<kLanes / 4>(w, sources, channels, packed);
    if (t.taps <= kLanes / 2) return pack_backward<kLanes / 2>(w, sources, channels, packed);
    pack_backward<kLanes>(w, sources, channels, packed);
  }

  // Calls visit(filter, its first tap's offset in the weight, and that tap's place when packed).
  template <class Visit>
  void each_by_lane(Span channels, Visit visit) const {
    for (Index lane = 0; lane < channels.count; ++lane) {
      for (Index o = 0; t.few && o < t.outputs; ++o)
        visit(o, o * length + (channels.first + lane) * t.taps, o * t.pitch() + lane);
      for (Index k = 0; k < t.narrow; ++k) {
        const Index source = channels.first + lane, result = source ^ k;
        const Index filter = t.backward ? source : result, input = t.backward ? result : source;
        visit(filter, filter * length + (input & (t.narrow - 1)) * t.taps, k * t.panel + lane);
      }
    }
  }

  // Adds the weights of a slice of a panel to a `Lookahead` or a `Tally`.
  template <class Runs>
  void list(const float* weight, Index group, Index slice, Index panel, Runs& runs) const {
    if (t.narrow) return;
    const Span filters = t.backward ? t.slice_of(group, slice) : t.panel_of(group, panel);
    const Span channels =
        t.backward ? part(panel, t.panel, t.outputs) : part(slice, t.slice, t.inputs);
    runs.add(weight + filters.first * length + channels.first * t.taps, channels.count * t.taps,
             filters.count, length);
  }

  // Calls visit(offset in the weight, filters, values, next) for blocks of at most a vector's
  // filters and values of each. Each call of next() gives a value's place in the packed panel.
  template <class Visit>
  DUDLEY_INLINE void each_block(Span filters, Span channels, Visit visit) const {
    const Index taps = t.taps, matrix = t.matrix, run = channels.count * taps;
    const Index rewind = t.panel - taps * matrix;
    for (Index column = 0; column < t.panel; column += kLanes) {
      const Span some{filters.first + column, most(0, least(kLanes, filters.count - column))};
      const Index start = some.first * length + channels.first * taps;
      Index place = column, left = taps;
      const auto next = DUDLEY_LAMBDA() {
        const Index at = place;
        place += matrix;
        if (--left == 0) left = taps, place += rewind;
        return at;
      };
      for (Index k = 0; k < run; k += kLanes) {
        if (some.count == kLanes && k + kLanes <= run) {
          visit(start + k, Span{some.first, kLanes}, kLanes, next);
        } else {
          visit(start + k, some, least(kLanes, run - k), next);
        }
      }
    }
  }

  void pack_forward(Filters w, Span filters, Span channels, float* packed) const {
    const Index step = length;
    each_block(
        filters, channels, DUDLEY_LAMBDA(Index at, Span some, Index values, auto next) {
          const Vec scale =
              w.scale && some.count ? load(w.scale + some.first, some.count) : Vec{} + 1;
          Vec block[kLanes];
          DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k, at = opaque(at + step)) {
            prefetch(w.v, at + 128);
            block[k] = k < some.count ? load(w.v + at, values) : Vec{};
          }
          transpose(block);
          DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k) {
            if (k < values) store(packed + next(), block[k] * scale);
          }
        });
  }

  // With one tap, a filter's channels already lie side by side.
  void copy_backward(Filters w, Span filters, Span channels, float* packed) const {
    const Index panel = t.panel, step = length;
    const float* from = w.v + filters.first * step + channels.first;
    for (Index filter = filters.first; filter < filters.end(); ++filter, from += step) {
      const float scale = w.scale ? w.scale[filter] : 1;
      for (Index k = 0; k < panel; k += kLanes, packed += kLanes) {
        prefetch(from, k + 32 * step);
        store(packed, k < channels.count ? load(from + k, channels.count - k) * scale : Vec{});
      }
    }
  }

  // The compiler leaves out the shuffles for all but the first kTaps rows of a transpose.
  template <int kTaps>
  void pack_backward(Filters w, Span filters, Span channels, float* packed) const {
    const Index taps = t.taps, matrix = t.matrix, panel = t.panel, step = length;
    const Index end = t.c.out_channels * length, ahead = (32 / taps + 4) * step;
    for (Index filter = filters.first; filter < filters.end(); ++filter, packed += panel) {
      const float scale = w.scale ? w.scale[filter] : 1;
      for (Index column = 0; column < panel; column += kLanes) {
        const Index start = opaque(filter * step + (channels.first + column) * taps);
        const Index count = opaque(channels.count - column);
        for (Index k = 0; k < kLanes * taps; k += 16) prefetch(w.v, start + k + ahead);
        const bool whole = count >= kLanes && start + kLanes * (taps + 1) <= end;
        for (Index tap = 0; tap < taps; tap += kTaps) {
          Vec block[kLanes];
          Index at = start + tap;
          if (whole) {
            DUDLEY_UNROLL for (Vec& row : block) row = load(w.v + at), at = opaque(at + taps);
          } else {
            DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k, at = opaque(at + taps)) {
              block[k] = k < count ? load(w.v + at, end - at) : Vec{};
            }
          }
          transpose(block);
          at = tap * matrix + column;
          DUDLEY_UNROLL for (int k = 0; k < kTaps; ++k, at = opaque(at + matrix)) {
            if (tap + k < taps) store(packed + at, block[k] * scale);
          }
        }
      }
    }
  }

  // The reverse of the forward pass's `pack`.
  void unpack(const float* packed, Index group, Index slice, Index panel, float* weight) const {
    if (const Index taps = t.taps, matrix = t.matrix; t.narrow || t.few) {
      return each_by_lane(t.slice_of(group, slice), [&](Index, Index at, Index place) {
        for (Index tap = 0; tap < taps; ++tap) weight[at + tap] = packed[place + tap * matrix];
      });
    }
    const Index step = length;
    each_block(
        t.panel_of(group, panel), part(slice, t.slice, t.inputs),
        DUDLEY_LAMBDA(Index at, Span some, Index values, auto next) {
          Vec block[kLanes];
          DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k) {
            block[k] = k < values ? load(packed + next()) : Vec{};
          }
          transpose(block);
          DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k, at = opaque(at + step)) {
            prefetch(weight, at + 64);
            if (k < some.count) store(weight + at, block[k], values);
          }
        });
  }
};

}  // namespace
}  // namespace dudley::cpu

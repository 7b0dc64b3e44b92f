// Moves filters between their own layout and panels, a block at a time, so that it stays in cache.
//
// A packed panel is [part][depth][kPanel], with `spread` between the parts.
#pragma once

#include "direct.h"

namespace dudley::cpu {
namespace {

// One filter's values in order, each as its place in a packed panel.
template <class Scheme>
struct FilterWalk {
  const Index taps, channels;
  Index* const places;  // of each tap, for channel 0

  FilterWalk(const Scheme& scheme, Index channels, Index part_stride, void* memory)
      : taps(scheme.cells() * Scheme::kParts),
        channels(channels),
        places(static_cast<Index*>(memory)) {
    for (Index cell = 0; cell < scheme.cells(); ++cell) {
      for (int part = 0; part < Scheme::kParts; ++part) {
        places[scheme.tap(cell, part)] = part * part_stride + cell * channels * kPanel;
      }
    }
  }
};

// For the forward pass: `filters` are the columns, and the depth is (cell, channel).
template <class Scheme>
void pack_by_filter(const FilterWalk<Scheme>& walk, Filters w, Span filters, float* packed) {
  const Index length = walk.taps * walk.channels;
  for (Index column = 0; column < kPanel; column += kLanes) {
    const Index first = filters.first + column, count = most(0, filters.count - column);
    const Vec scale = w.scale && count ? load(w.scale + first, count) : Vec{} + 1;
    for (Index k = 0, channel = 0, tap = 0; k < length; k += kLanes) {
      Vec block[kLanes];
      DUDLEY_UNROLL for (int row = 0; row < kLanes; ++row) {
        prefetch(w.v, (first + row + kLanes) * length + k);
        block[row] = row < count ? load(w.v + (first + row) * length + k, length - k) : Vec{};
      }
      transpose(block);
      DUDLEY_UNROLL for (int row = 0; row < kLanes; ++row) {
        if (k + row >= length) break;
        store(packed + walk.places[tap] + channel * kPanel + column, block[row] * scale);
        if (++tap == walk.taps) tap = 0, ++channel;
      }
    }
  }
}

// For the input gradient: `filters` are the depth, and (cell, channel) fills panel after panel.
template <class Scheme>
void pack_by_channel(const Scheme& scheme, Filters w, Span filters, Span channels, float* packed) {
  const Index taps = scheme.cells() * Scheme::kParts, columns = scheme.cells() * channels.count;
  const Index length = taps * scheme.c.in_channels / scheme.c.groups;
  const Index part_stride = spread(filters.count * kPanel), panel = Scheme::kParts * part_stride;
  const Index size = scheme.c.out_channels * length;
  for (Index row = 0; row < filters.count; ++row) {
    const Index filter = filters.first + row, start = filter * length + channels.first * taps;
    const float scale = w.scale ? w.scale[filter] : 1;
    auto target = [&](Index column, int part) {
      return packed + column / kPanel * panel + part * part_stride + row * kPanel + column % kPanel;
    };
    if (taps == 1 || channels.count % kLanes) {
      for (int part = 0; part < Scheme::kParts; ++part) {
        for (Index k = columns / kLanes * kLanes; k < round_up(columns, kPanel); k += kLanes) {
          store(target(k, part), Vec{});
        }
        for (Index cell = 0, column = 0; cell < scheme.cells(); ++cell) {
          const float* source = w.v + start + scheme.tap(cell, part);
          for (Index k = 0; k < channels.count; ++k)
            *target(column++, part) = source[k * taps] * scale;
        }
      }
      continue;
    }
    for (Index k = 0; k < channels.count; k += kLanes) {
      for (Index first_tap = 0; first_tap < taps; first_tap += kLanes) {
        Vec block[kLanes];
        DUDLEY_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          const Index at = start + (k + lane) * taps + first_tap;
          prefetch(w.v, at + 4 * length);
          block[lane] = load(w.v + at, size - at) * scale;
        }
        transpose(block);
        DUDLEY_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          if (first_tap + lane >= taps) break;
          const auto [cell, part] = Scheme::cell_and_part(first_tap + lane);
          store(target(cell * channels.count + k, part), block[lane]);
        }
      }
    }
    for (int part = 0; part < Scheme::kParts && columns % kPanel; ++part) {
      store(target(columns, part), Vec{});
    }
  }
}

// For the weight gradient: from `sums`, [product][(cell, channel)][kPanel], into planar filters.
// `staged` holds a vector for each of the block's taps and channels, rounded up to whole vectors.
template <class Scheme>
void unpack(const Scheme& scheme, const float* sums, Index plane, Span filters, Span channels,
            float* staged, float* d_weight) {
  const Index taps = scheme.cells() * Scheme::kParts, block_length = taps * channels.count;
  const Index length = taps * scheme.c.in_channels / scheme.c.groups;
  for (Index column = 0; column < filters.count; column += kLanes) {
    for (Index cell = 0, row = 0; cell < scheme.cells(); ++cell) {
      for (Index channel = 0; channel < channels.count; ++channel, ++row) {
        Vec parts[Scheme::kParts];
        Scheme::fold(sums + row * kPanel + column, plane, parts);
        DUDLEY_UNROLL for (int part = 0; part < Scheme::kParts; ++part) {
          store(staged + (channel * taps + scheme.tap(cell, part)) * kLanes, parts[part]);
        }
      }
    }
    float* target = d_weight + (filters.first + column) * length + channels.first * taps;
    for (Index k = 0; k < block_length; k += kLanes) {
      Vec block[kLanes];
      DUDLEY_UNROLL for (int row = 0; row < kLanes; ++row) block[row] =
          load(staged + (k + row) * kLanes);
      transpose(block);
      DUDLEY_UNROLL for (int row = 0; row < kLanes; ++row) {
        if (column + row < filters.count)
          store(target + row * length + k, block[row], block_length - k);
      }
    }
  }
}

}  // namespace
}  // namespace dudley::cpu

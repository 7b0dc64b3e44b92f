// Takes pixels or taps to Winograd's points and back, one axis after the other.
#pragma once

#include "matrices.h"

namespace dudley::cpu {
namespace {

// One side of a transform along one axis, for a run of tiles and several lines beside each other.
struct Strips {
  float* values;
  Index corner;  // of the first tile's first element, which need not exist
  Index along, beside, next;
  Span kept;    // the elements that exist: others are read as zeros, and not written
  Index slide;  // by how many of them each tile moves on

  DUDLEY_INLINE unsigned bits(Index tile, int size) const {
    const auto below = [&](Index end) {
      return (1u << most(0, least(size, end - tile * slide))) - 1;
    };
    return below(kept.end()) & ~below(kept.first);
  }
};

struct Extent {
  Index tiles, lines, width;  // the width is whole vectors
};

template <class Map, bool kWhole>
DUDLEY_INLINE void transform_tile(const Strips& in, const Strips& out, Index tile, Extent extent) {
  const unsigned has = in.bits(tile, Map::kIn), wants = out.bits(tile, Map::kOut);
  constexpr bool kPrefetches =
      Map::kOut >= Map::kIn;  // there are more points than streams the hardware follows
  Index from = in.corner + tile * in.next, to = out.corner + tile * out.next;
  for (Index line = 0; line < extent.lines; ++line, from += in.beside, to += out.beside) {
    for (Index k = 0; k < extent.width; k += kLanes) {
      Vec given[Map::kIn], made[Map::kOut];
      Index at = from + k;
      DUDLEY_UNROLL for (int j = 0; j < Map::kIn; ++j, at = opaque(at + in.along)) {
        given[j] = kWhole || __builtin_expect(has >> j & 1, 1) ? load(in.values + at) : Vec{};
      }
      Map::of(given, made);
      at = to + k;
      DUDLEY_UNROLL for (int j = 0; j < Map::kOut; ++j, at = opaque(at + out.along)) {
        if (!kWhole && __builtin_expect(!(wants >> j & 1), 0)) continue;
        store(out.values + at, made[j]);
        if (kPrefetches) prefetch<kForStore>(out.values, at + 64);
      }
    }
  }
}

template <class Map>
void transform_strips(const Strips& from, const Strips& to, const Extent& size) {
  const Strips in = from, out = to;  // copies, which the stores cannot alias
  const Extent extent = size;
  const auto whole = [](const Strips& side, Index tile, int count) {
    return side.kept.first <= tile * side.slide && tile * side.slide + count <= side.kept.end();
  };
  for (Index tile = 0; tile < extent.tiles; ++tile) {
    if (whole(in, tile, Map::kIn) && whole(out, tile, Map::kOut)) {
      transform_tile<Map, true>(in, out, tile, extent);
    } else {
      transform_tile<Map, false>(in, out, tile, extent);
    }
  }
}

using Transform = void (*)(const Strips&, const Strips&, const Extent&);

// F(results, taps) along one axis. F(1, 1) is the direct way.
struct Tile {
  int results, taps, points;
  Transform of_sources, of_deltas, of_taps;  // to the points
  Transform to_results, to_taps;
  float largest[kMaxPoints];  // factor from each point to a tap

  bool is_direct() const { return points == 1; }
};

template <int kResults, int kTaps>
constexpr Tile tile() {
  constexpr int kPoints = kResults + kTaps - 1;
  using Output = OutputMatrix<kPoints, kResults>;
  using Filter = FilterMatrix<kPoints, kTaps>;
  Tile made{kResults,
            kTaps,
            kPoints,
            transform_strips<ToPoints<InputMatrix<kPoints>>>,
            transform_strips<ToPoints<Output>>,
            transform_strips<ToPoints<Filter>>,
            transform_strips<FromPoints<Output>>,
            transform_strips<FromPoints<Filter>>,
            {}};
  for (int k = 0; k < kPoints * kTaps; ++k) {
    const float entry = Filter::at(k / kTaps, k % kTaps), size = entry < 0 ? -entry : entry;
    if (size > made.largest[k / kTaps]) made.largest[k / kTaps] = size;
  }
  return made;
}

constexpr Tile kTiles[] = {tile<1, 1>(), tile<2, 2>(), tile<2, 3>(), tile<4, 2>(), tile<3, 3>(),
                           tile<4, 3>(), tile<3, 4>(), tile<4, 4>(), tile<6, 3>(), tile<4, 5>(),
                           tile<3, 2>(), tile<5, 2>(), tile<6, 2>()};

// A rectangle of pixels, taps or points, of which only some lines and columns exist.
struct Grid {
  float* values;
  Index corner, down, across;
  Span lines, columns;
};

// The points of a run of tiles, `next` apart.
struct Points : Grid {
  Index next;
};

// Both axes' transforms of a run of tiles that lie side by side.
struct Transforms {
  // For the half-transformed columns, which so stay in the nearest cache.
  static constexpr Index kLineFloats = 1024, kMaxWidth = kLineFloats / kMaxPoints;

  const Tile &down, &across;

  Index longest_run(Index width) const {
    return most(1, (kLineFloats / width - across.taps + 1) / across.results);
  }

  void to_points(Transform Tile::* which, const Grid& in, const Points& out, Index tiles,
                 Index width) const {
    const Index slide = across.results;
    const Strips points{out.values, out.corner + out.lines.first * out.down,
                        out.across, out.down,
                        out.next,   out.columns,
                        0};
    if (down.is_direct()) {
      const Span columns = in.lines.count ? in.columns : Span{};
      const Strips pixels{in.values, in.corner, in.across, 0, slide * in.across, columns, slide};
      return (across.*which)(pixels, points, {tiles, 1, width});
    }
    const Strips pixels{
        in.values, in.corner + in.columns.first * in.across, in.down, in.across, 0, in.lines, 0};
    if (across.is_direct() && in.columns.count == tiles) {
      const Strips planes{out.values, out.corner, out.down, out.next, 0, out.lines, 0};
      return (down.*which)(pixels, planes, {1, tiles, width});
    }
    alignas(64) float half[kMaxPoints * (kLineFloats + 16)];
    const Index line = spread(in.columns.count * width);
    (down.*which)(pixels, {half, 0, line, width, 0, out.lines, 0}, {1, in.columns.count, width});
    const Index corner = out.lines.first * line - in.columns.first * width;
    (across.*which)({half, corner, width, line, slide * width, in.columns, slide}, points,
                    {tiles, out.lines.count, width});
  }

  // With several tiles, `out` has all of their columns.
  void from_points(Transform Tile::* which, const Points& in, const Grid& out, Index tiles,
                   Index width) const {
    const Index slide = across.results;
    const Strips points{
        in.values, in.corner + in.lines.first * in.down, in.across, in.down, in.next, in.columns,
        0};
    if (down.is_direct()) {
      const Strips pixels{out.values,         out.corner,  out.across, 0,
                          slide * out.across, out.columns, slide};
      return (across.*which)(points, pixels, {tiles, 1, width});
    }
    const Strips pixels{
        out.values, out.corner + out.columns.first * out.across, out.down, out.across, 0, out.lines,
        0};
    if (across.is_direct()) {
      const Strips planes{in.values, in.corner, in.down, in.next, 0, in.lines, 0};
      return (down.*which)(planes, pixels, {1, tiles, width});
    }
    alignas(64) float half[kMaxPoints * (kLineFloats + 16)];
    const Index line = spread(out.columns.count * width);
    const Index corner = in.lines.first * line - out.columns.first * width;
    (across.*which)(points, {half, corner, width, line, slide * width, out.columns, slide},
                    {tiles, in.lines.count, width});
    (down.*which)({half, 0, line, width, 0, in.lines, 0}, pixels, {1, out.columns.count, width});
  }
};

}  // namespace
}  // namespace dudley::cpu

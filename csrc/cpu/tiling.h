// How a pass is cut up: its tiles, which an estimate of their cost chooses, and its blocks of them.
//
// All of it follows from the shape alone. Each result is then summed by one thread in one order, so
// it repeats bit for bit with any number of threads.
#pragma once

#include "axis.h"
#include "few.h"
#include "images.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

// What is transformed once for several items of work must stay in the last-level cache.
constexpr Index kAheadFloats = 1 << 20;

// Whether a pass's filters are transformed once, and not by each block. Cores that share no cache
// pay more to pass them to each other than a few blocks do to make their own.
bool are_shared(double filter_floats, Index rows) {
  return rows >= 384 && filter_floats <= kAheadFloats;
}

enum class Kind { kForward, kInputGrad, kWeightGrad };

// A pass as a conv of its own. The weight gradient has the forward pass's.
//
// Where groups are narrow, a panel of their channels counts as one.
struct Shape {
  const Conv c;
  const Kind kind;
  const bool backward = kind == Kind::kInputGrad;
  const Axis down =
      Axis::of(c.height, c.out_height, c.kernel_h, c.stride_h, c.pad_h, c.dilation_h, backward);
  const Axis across =
      Axis::of(c.width, c.out_width, c.kernel_w, c.stride_w, c.pad_w, c.dilation_w, backward);
  const Images source = backward ? output_of(c) : input_of(c);
  const Images result = backward ? input_of(c) : output_of(c);
  const Index narrow = narrow_width(c);
  const bool few = !backward && has_few_outputs(c);
  const Index groups =
      narrow ? c.in_channels / (c.in_channels % kPanel ? kLanes : kPanel) : c.groups;
  const Index inputs = source.channels / groups, outputs = result.channels / groups;
  const Index taps = c.kernel_h * c.kernel_w;
  // A weight gradient's sums lie along channels, where a wide panel reads each source half as
  // often.
  const bool has_wide_panels = kLanes == 16 && kind == Kind::kWeightGrad && !narrow &&
                               outputs % kWidePanel == 0 && inputs * outputs >= 128 * kWidePanel;
  const Index panel = has_wide_panels ? kWidePanel : outputs > kLanes ? kPanel : kLanes;
  const Index panels = ceil_div(outputs, panel);
};

struct Tiles {
  const Tile *down = kTiles, *across = kTiles;

  bool are_direct() const { return down->is_direct() && across->is_direct(); }
};

// An axis's share of the work, as factors.
struct AxisCost {
  double products = 0, tiles, sources, results;

  AxisCost() = default;
  explicit AxisCost(const TiledAxis& axis)
      : tiles(axis.tiles),
        sources(axis.positions(axis.tiles) * axis.slots * axis.tile->points),
        results(axis.tiles * axis.phases * axis.tile->points) {
    axis.each_cell([&](const AxisCell& cell) { products += cell.points.count; });
  }
};

// In cycles, for one group, on a core that does two vectors' products a cycle.
double cost(const Shape& s, const AxisCost& down, const AxisCost& across, bool transforms) {
  constexpr double kPerMoved = 5, kPerFilter = 6, kPerFolded = 8;
  constexpr double kPerSearchedPixel = 12, kPerCall = 2000;
  const double batch = s.c.batch, rows = round_up(batch * down.tiles * across.tiles, kRowStep);
  const double in = ceil_div(s.inputs, kLanes), out = s.panels * s.panel / kLanes;  // vectors
  const double filters = down.products * across.products * s.inputs * out;
  const double moved =
      batch * (down.sources * across.sources * in + down.results * across.results * out);
  if (!transforms) return filters * rows / 2 + moved;
  const double common = filters * rows / 2 + kPerMoved * moved + kPerCall;
  if (s.kind == Kind::kWeightGrad) return common + kPerFolded * filters * ceil_div(rows, 256);
  const bool shared = are_shared(filters * kLanes * s.groups, rows);
  const Index makings = shared || rows < 96 ? 1 : most(2, ceil_div(rows, 144));
  const double searched = batch * s.source.pixels / (s.down.step * s.across.step);
  return common + kPerFilter * filters * makings + kPerSearchedPixel * searched;
}

Tiles cheapest_tiles(const Shape& s) {
  constexpr int kKinds = sizeof kTiles / sizeof(Tile);
  // More points round more, so the largest tiles must save a good share.
  constexpr int kUsualPoints = 36, kMostPoints = 49;
  Tiles best;
  if (s.narrow || s.few || !s.down.has_strands() || !s.across.has_strands()) return best;
  AxisCost costs[2][kKinds];
  for (int k = 0; k < 2 * kKinds; ++k) {
    const TiledAxis axis{k % 2 ? s.across : s.down, kTiles + k / 2};
    if (axis.is_possible()) costs[k % 2][k / 2] = AxisCost(axis);
  }
  double lowest = cost(s, costs[0][0], costs[1][0], false);
  for (int k = 1; k < kKinds * kKinds; ++k) {
    const int i = k / kKinds, j = k % kKinds;
    if (!costs[0][i].products || !costs[1][j].products) continue;
    const int points = kTiles[i].points * kTiles[j].points;
    if (points > kMostPoints) continue;
    const double estimate =
        cost(s, costs[0][i], costs[1][j], true) * (points > kUsualPoints ? 1.12 : 1);
    if (estimate < lowest) lowest = estimate, best = {kTiles + i, kTiles + j};
  }
  return best;
}

// A cell of each axis. It has a matrix of channels by filters for each of its points.
struct Cell {
  AxisCell down, across;
  Index first_matrix;  // among its phase's; the direct way's matrices are simply the taps

  Index matrix(Index i, Index j) const {
    return first_matrix + (i - down.points.first) * across.points.count + j - across.points.first;
  }
};

// Some lines and columns of points.
struct PointSet {
  Span lines{}, columns{};

  void include(const Cell& cell) {
    const auto hull = [](Span a, Span b) {
      const Index first = a.count ? least(a.first, b.first) : b.first;
      return Span{first, most(a.end(), b.end()) - first};
    };
    lines = hull(lines, cell.down.points), columns = hull(columns, cell.across.points);
  }
};

struct Phase {
  Span cells, matrices;
  PointSet points;
};

// A box of tiles, which are the rows of a product.
struct Block {
  Span samples, lines, columns;

  Index rows() const { return samples.count * lines.count * columns.count; }
};

// Channels are summed a slice at a time, for a panel of filters at a time.
struct Tiling : Shape {
  const Tiles tiles;
  const TiledAxis down{Shape::down, tiles.down}, across{Shape::across, tiles.across};
  const Transforms transforms{*tiles.down, *tiles.across};
  const bool direct = tiles.are_direct();
  const Index points = tiles.down->points * tiles.across->points, slots = down.slots * across.slots;
  List<Cell> cells{taps};
  List<Phase> phases{down.phases * across.phases};
  List<PointSet> slot_points{slots};
  Index matrices = 0;
  Index slice, slices, matrix;  // the last in floats
  Index samples, lines, columns, blocks;

  Tiling(const Shape& shape, Tiles tiles) : Shape(shape), tiles(tiles) {
    list_cells();
    // A slice of a panel should stay in the nearest cache, and all its points' in the next.
    const Index depth = ceil_div(cells.size(), phases.size());
    Index widest = few ? 64 : depth == 1 ? 128 : depth <= 4 ? 64 : depth < 10 ? 32 : 16;
    if (has_wide_panels) widest = most(16, widest / 2);
    while (widest > 16 && widest * panel * matrices / phases.size() > 220000) widest /= 2;
    slices = narrow ? 1 : ceil_div(inputs, widest);
    slice = least(inputs, round_up(ceil_div(inputs, slices), 16));
    matrix = narrow ? narrow * panel : few ? outputs * pitch() : spread(slice * panel);
    size_blocks();
  }

  Index pitch() const { return round_up(slice, kLanes); }  // of a slice's pixels in a canvas
  Index filter_floats() const { return groups * panels * slices * matrices * matrix; }
  Index rows() const { return samples * lines * columns; }
  Index all_rows() const { return c.batch * down.tiles * across.tiles; }
  bool shares_filters() const { return are_shared(filter_floats(), all_rows()); }

  // Narrow groups have too few products to repay listing what they will read from a near cache.
  bool looks_ahead() const { return !narrow || c.batch * source.size * narrow > 1 << 19; }

  Span slice_of(Index group, Index index) const {
    return {group * inputs + index * slice, part(index, slice, inputs).count};
  }

  Span panel_of(Index group, Index index) const {
    return {group * outputs + index * panel, part(index, panel, outputs).count};
  }

  Region sources_of(const Block& b, Span channels) const {
    return {b.samples.first, down.sources_of(b.lines), across.sources_of(b.columns), channels};
  }

  Region results_of(const Block& b, Span channels) const {
    return {b.samples.first, down.results_of(b.lines), across.results_of(b.columns), channels};
  }

  Block block(Index index) const {
    const Index wide = ceil_div(across.tiles, columns), high = ceil_div(down.tiles, lines);
    return {part(index / wide / high, samples, c.batch),
            part(index / wide % high, lines, down.tiles),
            part(index % wide, columns, across.tiles)};
  }

 private:
  void list_cells() {
    List<AxisCell> high(c.kernel_h), wide(c.kernel_w);
    down.each_cell([&](const AxisCell& cell) { high.add(cell); });
    across.each_cell([&](const AxisCell& cell) { wide.add(cell); });
    for (Index index = 0; index < down.phases * across.phases; ++index) {
      Phase phase{{cells.size(), 0}, {direct ? 0 : matrices, 0}, {}};
      for (const AxisCell& i : high) {
        if (i.phase != index / across.phases) continue;
        for (const AxisCell& j : wide) {
          if (j.phase != index % across.phases) continue;
          const Cell cell{i, j,
                          direct ? i.first_tap * c.kernel_w + j.first_tap : phase.matrices.count};
          cells.add(cell), phase.points.include(cell);
          ++phase.cells.count, phase.matrices.count += i.points.count * j.points.count;
        }
      }
      phases.add(phase), matrices += phase.matrices.count;
    }
    for (Index slot = 0; slot < slots; ++slot) {
      PointSet set;
      for (const Cell& cell : cells) {
        if (cell.down.slot * across.slots + cell.across.slot == slot) set.include(cell);
      }
      slot_points.add(set);
    }
  }

  // Few enough rows for L2 to hold their sources, but enough to repay fetching, or making, filters.
  Index wanted_rows() const {
    constexpr Index kInL2 = 100000, kMostFloats = 6 << 20, kFewest = 48;
    const Index per_channel = points * slots * down.advance * across.advance;
    const Index per_row = per_channel * round_up(inputs, kLanes);
    if (kind == Kind::kWeightGrad && direct) return narrow || few ? 96 : 192;
    if (filter_floats() > kAheadFloats)
      return least(direct ? 384 : 144, most(kFewest, kMostFloats / per_row));
    if (kind == Kind::kWeightGrad) return least(96, most(kFewest, kInL2 / (per_channel * slice)));
    if (!shares_filters()) return all_rows() < 96 ? 96 : least(144, ceil_div(all_rows(), 2));
    const Index sheet = result.planar * points * panel * phases.size();
    return least(192, most(direct ? 96 : kFewest, kInL2 / (per_row + sheet)));
  }

  // A few blocks should be a power of two, so that threads get equal shares.
  Index evenly_shared(Index rows) const {
    const Index count = ceil_div(all_rows(), rows);
    if (count >= 16 || groups > 1 || kind == Kind::kWeightGrad) return rows;
    Index power = 1;
    while (power < count) power *= 2;
    return ceil_div(all_rows(), power);
  }

  void size_blocks() {
    // A block is long beside the sources that it shares with the next.
    const auto shortest = [](const TiledAxis& axis, Index factor) {
      return least(axis.tiles, most(axis.gap, factor * axis.halo / axis.advance));
    };
    const auto even = [](Index total, Index wanted, Index unit) {
      return least(total, round_up(ceil_div(total, ceil_div(total, most(1, wanted))), unit));
    };
    const Index wanted = evenly_shared(wanted_rows()), low = shortest(down, 2);
    columns = even(across.tiles, most(shortest(across, 4), wanted / low), across.gap);
    lines = even(down.tiles, most(low, wanted / columns), down.gap);
    samples = even(c.batch, wanted / (down.tiles * across.tiles), 1);
    blocks =
        ceil_div(c.batch, samples) * ceil_div(down.tiles, lines) * ceil_div(across.tiles, columns);
  }
};

}  // namespace
}  // namespace dudley::cpu

// The forward conv or the input gradient. An item of work is a block, for some of a group's panels.
#pragma once

#include "mending.h"
#include "panels.h"
#include "rows.h"

namespace dudley::cpu {
namespace {

// Transformed filters that are kept for another pass start with their tiles' numbers.
constexpr Index kPanelsHeader = 16;

float panels_tag(const Tiling& t) {
  return (t.tiles.down - kTiles) * 64 + (t.tiles.across - kTiles);
}

// 0 where filters are transformed just before each use.
Index kept_panel_floats(const Tiling& t) {
  return t.blocks > 1 && t.shares_filters() ? kPanelsHeader + t.filter_floats() : 0;
}

void transform_filters(const Tiling& t, Filters w, float* out, int threads) {
  out[0] = panels_tag(t);
  Panels{t}.transform_all(w, out + kPanelsHeader, threads);
}

class Pass {
 public:
  // Winograd's tiles need `mending`. A `tally` gets the filters that blocks pack for themselves.
  Pass(const Tiling& t, const float* source, Filters w, const Epilogue& e, float* result,
       const Mending* mending = nullptr, Tally* tally = nullptr)
      : t(t), source(source), w(w), e(e), result(result), mending(mending), tally(tally) {
    for (const Phase& phase : t.phases) {
      for (Index point = 0; point < t.points; ++point) {
        const Index i = point / t.across.tile->points, j = point % t.across.tile->points;
        starts.add(stretches.size());
        for (Index index = phase.cells.first; index < phase.cells.end(); ++index) {
          const Cell& cell = t.cells[index];
          if (!cell.down.points.holds(i) || !cell.across.points.holds(j)) continue;
          stretches.add({rows.offset(cell, i, j), cell.matrix(i, j) * t.matrix});
        }
      }
    }
    starts.add(stretches.size());
  }

  void run(int threads) {
    const float* ready = w.panels && w.panels[0] == panels_tag(t) ? w.panels : nullptr;
    if (const Index floats = kept_panel_floats(t); floats && !ready) {
      float* made = shared_scratch(Shared::kFilters, floats);
      transform_filters(t, w, made, threads);
      ready = made;
    }
    const Index groups = t.groups, boxes = t.blocks * groups,
                canvas_size = t.slices * rows.slice_size;
    const Index pieces = pieces_for(boxes, threads, t.panels);
    float* ahead = nullptr;
    if (pieces > 2 && canvas_size && boxes * canvas_size <= 2 * kAheadFloats) {
      ahead = shared_scratch(Shared::kRows, boxes * canvas_size);
      const Index sizes[] = {rows.sheet_size()};
      share(boxes * t.slices, threads, sizes, [&](Index item, float** buffers) {
        const Index box = item / t.slices;
        rows.fill(source, t.block(box / groups), t.slice_of(box % groups, item % t.slices),
                  ahead + item * rows.slice_size, buffers[0]);
      });
    }

    Index most_matrices = 0;
    for (const Phase& phase : t.phases) most_matrices = most(most_matrices, phase.matrices.count);
    const Index sizes[] = {ahead ? 0 : canvas_size,
                           most(rows.sheet_size(), sheet_size()),
                           rows.list_size(),
                           t.points * plane,
                           ready ? 0 : (keeps_packed ? t.slices : 1) * panels.packing.size,
                           ready || t.direct ? 0 : most_matrices * t.matrix,
                           Lookahead::kFloats};
    share(boxes * pieces, threads, sizes, [&](Index item, float** buffers) {
      const Index box = item / pieces, piece = item % pieces;
      const Block b = t.block(box / groups);
      if (all_unfit(b)) return;
      Lookahead lookahead(buffers[6]);
      const Work work{b,
                      box / groups,
                      box % groups,
                      ahead ? ahead + box * canvas_size : buffers[0],
                      buffers[1],
                      rows.list(b, buffers[2]),
                      buffers[3],
                      buffers[4],
                      buffers[5],
                      ready ? ready + kPanelsHeader : nullptr,
                      lookahead};
      for (Index slice = 0; slice < t.slices && !ahead; ++slice) {
        rows.fill(source, b, t.slice_of(work.group, slice), work.canvas + slice * rows.slice_size,
                  work.sheet);
      }
      for (Index panel = t.panels * piece / pieces, end = t.panels * (piece + 1) / pieces;
           panel < end; ++panel) {
        foresee(work, panel, panel + 1 == t.panels && !ahead && box + 1 < boxes ? box + 1 : 0);
        for (Index phase = 0; phase < t.phases.size(); ++phase) {
          sum(work, panel, phase);
          emit(work, t.panel_of(work.group, panel), phase);
        }
        if (t.result.planar) write_sheets(work, t.panel_of(work.group, panel));
      }
    });
  }

 private:
  struct Work {
    Block block;
    Index number, group;  // the first is the block's
    float *canvas, *sheet;
    const Index* places;
    float *sums, *packed, *transformed;
    const float* ready;
    Lookahead& lookahead;
  };

  const Tiling& t;
  const float* const source;
  const Filters w;
  const Epilogue& e;
  float* const result;
  const Mending* const mending;
  Tally* const tally;
  const Rows rows{t};
  const Panels panels{t};
  const PaddingCheck padding{{t, source, w}};
  const bool pads_deltas = t.backward && (t.down.reads_padding() || t.across.reads_padding());
  const bool keeps_packed = t.phases.size() > 1;
  // A planar result is transposed from a sheet, which the sums may already be.
  const bool has_sheet = t.result.planar && (!t.direct || t.phases.size() > 1);
  const Index plane = spread(t.rows() * t.panel);  // of a point's sums
  List<Stretch> stretches{t.matrices};
  List<Index> starts{t.phases.size() * t.points + 1};  // in `stretches`, of each phase's points

  bool all_unfit(const Block& b) const {
    for (Index sample = b.samples.first; sample < b.samples.end(); ++sample) {
      if (!mending || !mending->is_unfit(sample)) return false;
    }
    return true;
  }

  // While a panel is summed: the filters to be packed next, its results, and a box's sources.
  void foresee(const Work& work, Index panel, Index next_box) const {
    Lookahead& ahead = work.lookahead;
    ahead.clear();
    if (!t.looks_ahead()) return;
    const Index first = panel * t.slices + (keeps_packed ? t.slices : 1);
    for (Index k = first; k < least(first + t.slices, t.panels * t.slices) && !work.ready; ++k) {
      panels.packing.list(w.v, work.group, k % t.slices, k / t.slices, ahead);
    }
    const Region results = t.results_of(work.block, t.panel_of(work.group, panel));
    const auto add = [&](const auto* values) {
      ahead.add(values, t.result, results, work.block.samples.count);
    };
    add(result), add(e.mask), add(e.signs), add(e.kept_mask), add(e.addend);
    if (next_box) {
      const Block next = t.block(next_box / t.groups);
      ahead.add(source, t.source, t.sources_of(next, {next_box % t.groups * t.inputs, t.inputs}),
                next.samples.count);
    }
    const Index tiles = ceil_div(work.block.rows(), t.narrow ? narrow_rows(t.narrow) : kTileRows);
    const Index turns = t.narrow || t.few ? ceil_div(t.inputs, kLanes) : ceil_div(t.inputs, kTurn);
    ahead.spread_over(tiles * t.matrices * turns);
  }

  const float* filters(const Work& work, Index panel, Index phase, Index slice) const {
    const Index skipped = t.phases[phase].matrices.first * t.matrix;
    if (work.ready) return work.ready + panels.start(work.group, panel, slice) + skipped;
    float* packed = work.packed + (keeps_packed ? slice * panels.packing.size : 0);
    if (phase == 0) panels.packing.pack(w, work.group, slice, panel, packed);
    if (phase == 0 && tally && panel % t.blocks == work.number)
      panels.packing.list(w.v, work.group, slice, panel, *tally);
    if (t.direct) return packed;
    panels.transform(packed, t.phases[phase], slice, work.transformed);
    return work.transformed;
  }

  void sum(const Work& work, Index panel, Index phase) const {
    const Index count = work.block.rows(), ahead = !work.ready ? 0
                                                   : t.direct  ? panels.size
                                                               : t.matrix;
    const Index a_ahead = t.slices * t.points == 1 ? 0 : rows.in_place ? t.slice : rows.point;
    if (!t.phases[phase].cells.count) clear(work.sums, count * t.panel);
    for (Index slice = 0; slice < t.slices; ++slice) {
      const Span channels = t.slice_of(work.group, slice);
      const float* a =
          rows.slice(source, work.block, channels, work.canvas + slice * rows.slice_size);
      const float* b = filters(work, panel, phase, slice);
      for (Index point = 0; point < t.points; ++point) {
        const Stretch* first = stretches.begin() + starts[phase * t.points + point];
        const Stretch* end = stretches.begin() + starts[phase * t.points + point + 1];
        if (first == end) continue;
        const AlongChannels terms{a,     work.places,   b, first, end, channels.count, a_ahead,
                                  ahead, work.lookahead};
        const Sums out{work.sums + point * plane, count, t.panel, slice > 0};
        t.narrow ? multiply_narrow(t.narrow, terms, out)
        : t.few  ? multiply_few(terms, t.outputs, t.pitch(), out)
                 : multiply(terms, out);
      }
    }
  }

  Index sheet_size() const {
    return has_sheet * t.samples * t.down.results_of({0, t.lines}).count *
           t.across.results_of({0, t.columns}).count * t.panel;
  }

  Sheet sheet_of(const Work& work, const Region& r) const {
    const Index start = (r.sample - work.block.samples.first) * r.pixels() * t.panel;
    return {(has_sheet ? work.sheet : work.sums) + start, r.columns.count * t.panel, t.panel};
  }

  void write_sheets(const Work& work, Span channels) const {
    Region r = t.results_of(work.block, channels);
    for (; r.sample < work.block.samples.end(); ++r.sample) {
      write_planar(sheet_of(work, r), e, result, t.result, r.inside(t.result));
    }
  }

  // One phase's results, to channels-last images, or else to the sheet.
  void emit(const Work& work, Span channels, Index phase) const {
    const Block& b = work.block;
    const Index high = phase / t.across.phases, wide = phase % t.across.phases;
    const Index width = round_up(channels.count, kLanes), line = b.columns.count * t.panel;
    Region region = t.results_of(b, channels);
    const auto in_sheet = [&](const Lattice& lines, const Lattice& columns) {
      const Sheet all = sheet_of(work, region);
      return Sheet{all.at(lines.first - region.lines.first, columns.first - region.columns.first),
                   lines.spacing * all.down, columns.spacing * all.across};
    };
    const auto write = [&](const Results& r) {
      const Region pixels{r.sample,
                          {r.lines.first, r.lines.kept.count},
                          {r.columns.first, r.columns.kept.count},
                          channels};
      write_channels_last(r.sheet, e, result, t.result, pixels, r.lines.spacing, r.columns.spacing);
    };
    for (float* sums = work.sums; region.sample < b.samples.end();
         ++region.sample, sums += b.lines.count * line) {
      if (t.direct) {
        const Results r{region.sample,
                        t.down.results_at(b.lines.first, b.lines.count, high),
                        t.across.results_at(b.columns.first, b.columns.count, wide),
                        channels,
                        {sums, line, t.panel}};
        if (pads_deltas) padding.mend(r);
        if (!t.result.planar) write(r);
        if (has_sheet)
          copy_sheet(r.sheet, in_sheet(r.lines, r.columns), b.lines.count, b.columns.count, width);
        continue;
      }
      const PointSet& set = t.phases[phase].points;
      alignas(64) float room[kMaxPoints * (Transforms::kLineFloats + 16)];
      for (Index i = 0; i < b.lines.count; ++i) {
        const Lattice lines = t.down.results_at(b.lines.first + i, 1, high);
        if (!lines.kept.count) continue;
        t.across.each_run(
            b.columns.count, t.transforms.longest_run(width), DUDLEY_LAMBDA(Index j, Index count) {
              const Lattice columns = t.across.results_at(b.columns.first + j, count, wide);
              if (!columns.kept.count) return;
              const Index pixels = count * t.across.tile->results;
              const Sheet sheet =
                  has_sheet ? in_sheet(lines, columns) : Sheet{room, spread(pixels * width), width};
              const Points points{{sums, i * line + j * t.panel, t.across.tile->points * plane,
                                   plane, set.lines, set.columns},
                                  t.across.gap * t.panel};
              const Grid grid{sheet.values, 0, sheet.down, sheet.across, {0, t.down.tile->results},
                              {0, pixels}};
              t.transforms.from_points(&Tile::to_results, points, grid, count, width);
              const Results r{region.sample, lines, columns, channels, sheet};
              mending->mend(r, t.transforms, points, count);
              if (!has_sheet) write(r);
            });
      }
    }
  }

  static void copy_sheet(Sheet from, Sheet to, Index lines, Index columns, Index width) {
    for (Index i = 0; i < lines; ++i) {
      for (Index j = 0; j < columns; ++j) {
        for (Index k = 0; k < width; k += kLanes) store(to.at(i, j) + k, load(from.at(i, j) + k));
      }
    }
  }
};

}  // namespace
}  // namespace dudley::cpu

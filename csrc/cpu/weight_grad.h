// The weight gradient. An item of work sums a split of the blocks, for some slices and some panels.
#pragma once

#include "panels.h"
#include "rows.h"

namespace dudley::cpu {
namespace {

// A split costs as much as some tens of rows.
Index useful_splits(const Tiling& t) {
  return most(1, least(least(t.blocks, t.all_rows() / 384),
                       kMaxSplits / (t.groups * ceil_div(t.inputs * t.outputs, 64 * 128))));
}

struct WeightGrad {
  const Tiling& t;
  const Pairs pairs;  // each has an equal part of the batch
  const Index splits;
  const Rows rows{t, pairs.count == 1};
  const Panels panels{t};
  const Index plane = spread(t.rows() * t.panel), deltas_size = t.points * plane;

  // Calls visit(the pair's number, its part of the block, the block's samples before that).
  template <class Visit>
  void each_part(const Block& b, Visit visit) const {
    const Index batch = t.c.batch / pairs.count;
    for (Index first = b.samples.first; first < b.samples.end();) {
      const Index pair = first / batch, end = least(b.samples.end(), (pair + 1) * batch);
      const Block own{{first - pair * batch, end - first}, b.lines, b.columns};
      visit(pair, own, first - b.samples.first);
      first = end;
    }
  }

  // Whether the result stands, which a transformed one does only if it is finite.
  bool operator()(Partials out, int threads) const {
    // An item transforms its own operands, so the larger the better, while its sums stay in cache.
    const bool one_block = t.blocks == splits;
    Index wide = least(t.panels, 256 / t.panel);
    Index deep = one_block ? t.slices : least(t.slices, most(1, (1 << 20) / (wide * panels.size)));
    const auto count_items = [&] {
      return splits * t.groups * ceil_div(t.slices, deep) * ceil_div(t.panels, wide);
    };
    while (pieces_for(count_items(), threads, deep * wide) > 1) {
      Index& longer = wide == 1 || (deep > 1 && deep * t.slice > wide * t.panel) ? deep : wide;
      longer = ceil_div(longer, 2);
    }
    const Index depths = ceil_div(t.slices, deep), widths = ceil_div(t.panels, wide);
    const Index sizes[] = {rows.slice_size,
                           most(rows.sheet_size(), sheet_size()),
                           rows.list_size(),
                           wide * deltas_size,
                           (one_block ? 1 : deep * wide) * panels.size,
                           t.direct ? 0 : panels.packing.size,
                           Lookahead::kFloats};
    int spoilt = 0;
    share(count_items(), threads, sizes, [&](Index item, float** buffers) {
      float *canvas = buffers[0], *sheet = buffers[1], *deltas = buffers[3], *packed = buffers[5];
      const Span slices = part(item % depths, deep, t.slices);
      const Span band = part(item / depths % widths, wide, t.panels);
      const Index group = item / depths / widths % t.groups,
                  split = item / depths / widths / t.groups;
      const Index begin = t.blocks * split / splits, end = t.blocks * (split + 1) / splits;
      float* d_weight = out.weight + split * t.c.out_channels * panels.packing.length;
      float* d_bias = out.bias && !slices.first ? out.bias + split * t.c.out_channels : nullptr;
      Lookahead ahead(buffers[6]);
      for (Index index = begin; index < end; ++index) {
        const Block b = t.block(index);
        const Index* places = rows.list(b, buffers[2]);
        for (Index k = 0; k < band.count; ++k) {
          const Span filters = t.panel_of(group, band.first + k);
          if (d_bias && index == begin) clear(d_bias + filters.first, filters.count);
          float* own = deltas + k * deltas_size;
          // Stale values might be slow, or not finite.
          if (round_up(filters.count, kLanes) < t.panel) clear(own, deltas_size);
          each_part(b, [&](Index pair, const Block& some, Index before) {
            absorb(pairs.of[pair].dy, some, filters,
                   own + before * b.lines.count * b.columns.count * t.panel, sheet,
                   pair < pairs.biased ? d_bias : nullptr, pair ? nullptr : out.sample_scale);
          });
        }
        for (Index slice = slices.first; slice < slices.end(); ++slice) {
          const Span channels = t.slice_of(group, slice);
          each_part(b, [&](Index pair, const Block& some, Index before) {
            rows.fill(pairs.of[pair].x, some, channels, canvas + before * rows.sample, sheet);
          });
          const float* a = rows.slice(pairs.of[0].x, b, channels, canvas);
          for (Index k = 0; k < band.count; ++k) {
            ahead.clear();
            if (index + 1 == end)
              panels.packing.list(d_weight, group, slice, band.first + k, ahead);
            // The next slice's sources, or the next block's, come with the last panel.
            const bool goes_on = slice + 1 < slices.end();
            if (t.looks_ahead() && (goes_on || index + 1 < end)) {
              const Span later = t.slice_of(group, goes_on ? slice + 1 : slices.first);
              const Span filters = t.panel_of(group, band.first + k);
              each_part(goes_on ? b : t.block(index + 1),
                        [&](Index pair, const Block& next, Index) {
                          const auto [x, dy] = pairs.of[pair];
                          const Index samples = next.samples.count;
                          if (!goes_on)
                            ahead.add(dy, t.result, t.results_of(next, filters), samples);
                          if (k + 1 == band.count)
                            ahead.add(x, t.source, t.sources_of(next, later), samples);
                        });
            }
            ahead.spread_over(turns(channels.count, b.rows()));
            float* sums =
                buffers[4] + (one_block ? 0 : (slice - slices.first) * wide + k) * panels.size;
            add_products({a, places, deltas + k * deltas_size, b.rows(), ahead},
                         {sums, channels.count, t.panel, index > begin});
            if (index + 1 < end) continue;
            if (!t.direct && !panels.fold(sums, slice, packed))
              __atomic_store_n(&spoilt, 1, __ATOMIC_RELAXED);
            panels.packing.unpack(t.direct ? sums : packed, group, slice, band.first + k, d_weight);
          }
        }
      }
    });
    return !spoilt;
  }

  // Those of the lookahead, during `add_products`.
  Index turns(Index channels, Index pixels) const {
    if (!t.narrow && !t.few)
      return ceil_div(channels, kTileRows >> t.has_wide_panels) * t.matrices *
             ceil_div(pixels, kTurn);
    const Index tiles =
        ceil_div(t.taps, narrow_taps(most(1, t.narrow))) * ceil_div(channels, kLanes);
    return tiles * ceil_div(pixels, kPixelsInTurn);
  }

  void add_products(AlongPixels all, Sums out) const {
    if (t.narrow || t.few) {
      List<Stretch> taps(t.taps);
      for (const Cell& cell : t.cells)
        taps.add({rows.offset(cell, 0, 0), cell.matrix(0, 0) * t.matrix});
      return t.few ? multiply_few(all, taps, t.outputs, t.pitch(), out)
                   : multiply_narrow(t.narrow, all, taps, out);
    }
    const PointSet& set = t.phases[0].points;
    for (Index i = set.lines.first; i < set.lines.end(); ++i) {
      for (Index j = set.columns.first; j < set.columns.end(); ++j) {
        const float* b = all.b + (i * t.across.tile->points + j) * plane;
        for (const Cell& cell : t.cells) {
          if (!cell.down.points.holds(i) || !cell.across.points.holds(j)) continue;
          const AlongPixels terms{all.a + rows.offset(cell, i, j), all.places, b, all.length,
                                  all.lookahead};
          const Sums sums{out.values + cell.matrix(i, j) * t.matrix, out.rows, out.width,
                          out.accumulate};
          t.has_wide_panels ? multiply_wide(terms, sums) : multiply(terms, sums);
        }
      }
    }
  }

  Index sheet_size() const {
    if (t.direct || !View::needs_sheet(t.result, t.outputs)) return 0;
    return t.down.results_of({0, t.lines}).count * t.across.results_of({0, t.columns}).count *
           t.panel;
  }

  // A panel of a block's deltas, as [point][row][filter]. Their sums go to `d_bias`.
  void absorb(const float* dy, const Block& b, Span filters, float* out, float* room, float* d_bias,
              const float* sample_scale) const {
    const Index width = round_up(filters.count, kLanes), line = b.columns.count * t.panel;
    if (!View::needs_sheet(t.result, t.outputs)) room = nullptr;
    Region region = t.results_of(b, filters);
    for (; region.sample < b.samples.end(); ++region.sample, out += b.lines.count * line) {
      const auto add_to_bias = [&](Sheet sheet, const Region& r) {
        const float scale = d_bias && sample_scale ? sample_scale[r.sample] : 1;
        if (d_bias)
          add_pixels(sheet, r.lines.count, r.columns.count, filters.count, scale,
                     d_bias + filters.first);
      };
      if (t.direct) {
        read_inside(dy, t.result, region, {out, line, t.panel});
        add_to_bias({out, line, t.panel}, region);
        continue;
      }
      const View view(dy, t.result, region, room);
      const PointSet& set = t.phases[0].points;
      const Index longest = t.down.direct ? t.columns : t.transforms.longest_run(width);
      for (Index i = 0; i < b.lines.count; ++i) {
        const Lattice lines = t.down.results_at(b.lines.first + i, 1, 0);
        t.across.each_run(
            b.columns.count, longest, DUDLEY_LAMBDA(Index j, Index count) {
              const Lattice columns = t.across.results_at(b.columns.first + j, count, 0);
              const Points points{{out, i * line + j * t.panel, t.across.tile->points * plane,
                                   plane, set.lines, set.columns},
                                  t.across.gap * t.panel};
              t.transforms.to_points(&Tile::of_deltas, view.grid(lines, columns), points, count,
                                     width);
            });
      }
      add_to_bias(view.sheet, view.region);
    }
  }
};

}  // namespace
}  // namespace dudley::cpu

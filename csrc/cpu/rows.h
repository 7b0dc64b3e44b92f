// The left operand of the products: a block's sources, in a canvas where windows are read in place.
//
// A slice of channels is [point][slot][sample][line][column][channel]. The direct way's canvas is a
// padded copy, or else the channels-last images themselves.
#pragma once

#include "tiling.h"

namespace dudley::cpu {
namespace {

// Part of one sample as channels-last pixels: in the images if it can be, or else in a sheet.
struct View {
  Region region;
  Sheet sheet;

  static bool needs_sheet(const Images& images, Index group_channels) {
    return images.planar || group_channels % kLanes;
  }

  View(const float* values, const Images& images, const Region& wanted, float* room)
      : region(wanted.inside(images)) {
    if (!room) {
      const Index at =
          images.at(region.sample, region.lines.first, region.columns.first, region.channels.first);
      sheet = {const_cast<float*>(values) + (region.pixels() ? at : 0),
               images.width * images.channels, images.channels};
      return;
    }
    const Index across = round_up(region.channels.count, kLanes);
    sheet = {room, region.columns.count * across, across};
    if (region.pixels()) read_inside(values, images, region, sheet);
  }

  DUDLEY_INLINE Grid grid(const Lattice& lines, const Lattice& columns) const {
    const Index corner = (lines.first - region.lines.first) * sheet.down +
                         (columns.first - region.columns.first) * sheet.across;
    return {sheet.values, corner,      lines.spacing * sheet.down, columns.spacing * sheet.across,
            lines.kept,   columns.kept};
  }
};

struct Rows {
  const Tiling& t;
  const bool has_one_source = true;
  // A pixel of 2 KiB would put all of a product's rows on two of the cache's sets.
  const bool in_place = t.direct && has_one_source &&
                        !((t.narrow || t.few) && t.kind == Kind::kWeightGrad) &&
                        !View::needs_sheet(t.source, t.inputs) && !t.down.reads_padding() &&
                        !t.across.reads_padding() && t.source.channels % 512 != 0;
  const Index high = in_place ? t.source.height : t.down.positions(t.lines);
  const Index wide = in_place ? t.source.width : t.across.positions(t.columns);
  const Index across = in_place ? t.source.channels : t.pitch();
  const Index down = wide * across, sample = high * down, plane = spread(t.samples * sample);
  const Index point = t.slots * plane;
  const Index slice_size = in_place ? 0 : t.points * point;

  Index sheet_size() const {
    if (t.direct || !View::needs_sheet(t.source, t.inputs)) return 0;
    const auto extent = [](const TiledAxis& axis, Index count) {
      return least(axis.sources, axis.sources_of({0, count}).count);
    };
    return extent(t.down, t.lines) * extent(t.across, t.columns) * across;
  }

  Index list_size() const { return 2 * (t.rows() + kRowStep); }

  // Where each of a block's tiles lies in the canvas. Spare ones fill the last step of rows.
  const Index* list(const Block& b, float* memory) const {
    Index *places = reinterpret_cast<Index*>(memory), *place = places;
    const Index next_line = t.down.advance * down, next = t.across.advance * across;
    for (Index n = 0; n < b.samples.count; ++n) {
      for (Index i = 0; i < b.lines.count; ++i) {
        for (Index j = 0; j < b.columns.count; ++j)
          *place++ = n * sample + i * next_line + j * next;
      }
    }
    for (Index k = 0; k < kRowStep; ++k) *place++ = 0;
    return places;
  }

  // From a tile to a cell's sources at a point.
  Index offset(const Cell& cell, Index i, Index j) const {
    return (i * t.across.tile->points + j) * point +
           (cell.down.slot * t.across.slots + cell.across.slot) * plane + cell.down.shift * down +
           cell.across.shift * across;
  }

  // A slice that `fill` has filled.
  const float* slice(const float* source, const Block& b, Span channels,
                     const float* canvas) const {
    if (!in_place) return canvas;
    return source + t.source.at(b.samples.first, t.down.sources_of(b.lines).first,
                                t.across.sources_of(b.columns).first, channels.first);
  }

  void fill(const float* source, const Block& b, Span channels, float* canvas, float* room) const {
    if (in_place) return;
    Region region = t.sources_of(b, channels);
    if (!View::needs_sheet(t.source, t.inputs)) room = nullptr;
    for (; region.sample < b.samples.end(); ++region.sample, canvas += sample) {
      if (t.direct) {
        read_padded(source, t.source, region, {canvas, down, across});
      } else {
        transform(View(source, t.source, region, room), b, canvas);
      }
    }
  }

  void transform(const View& view, const Block& b, float* canvas) const {
    const Index width = round_up(view.region.channels.count, kLanes);
    const Index longest = t.down.direct ? wide : t.transforms.longest_run(width);
    for (Index line = 0; line < t.down.positions(b.lines.count); ++line) {
      for (Index i = 0; i < t.down.slots; ++i) {
        const Lattice lines = t.down.sources_at(b.lines.first, line, 1, i);
        t.across.each_run(
            t.across.positions(b.columns.count), longest, DUDLEY_LAMBDA(Index column, Index count) {
              for (Index j = 0, slot = i * t.across.slots; j < t.across.slots; ++j, ++slot) {
                const Lattice columns = t.across.sources_at(b.columns.first, column, count, j);
                const PointSet& set = t.slot_points[slot];
                const Points out{{canvas, slot * plane + line * down + column * across,
                                  t.across.tile->points * point, point, set.lines, set.columns},
                                 t.across.gap * across};
                t.transforms.to_points(&Tile::of_sources, view.grid(lines, columns), out, count,
                                       width);
              }
            });
      }
    }
  }
};

}  // namespace
}  // namespace dudley::cpu

// The forward conv. An item of work is a block of rows, for some panels of a group's filters.
#pragma once

#include "doubts.h"
#include "panels.h"

namespace dudley::cpu {
namespace {

template <class Scheme>
struct Forward {
  static constexpr int kProducts = Rows<Scheme>::kProducts;

  const Rows<Scheme>& rows;
  const Repeats* repeats = nullptr;  // of x, which Winograd's scheme needs
  const Index groups = rows.c.groups, outputs = rows.outputs, depth = rows.cells * rows.inputs;
  const Index block = rows.block(rows.all, depth), blocks = ceil_div(rows.all, block);
  const Index group_panels = ceil_div(outputs, kPanel);
  const Panels<Scheme> panels{depth};
  const Index walk_size = 2 * rows.cells * Scheme::kParts;

  Index panel_floats() const {
    const Index floats = groups * group_panels * panels.transformed_size;
    return blocks > 1 && floats <= kAheadFloats ? floats : 0;
  }

  void transform_filters(Filters w, float* out, int threads) const {
    const Index sizes[] = {panels.packed_size, walk_size};
    share(groups * group_panels, threads, sizes, [&](Index item, float** buffers) {
      const FilterWalk<Scheme> walk(rows.scheme, rows.inputs, panels.matrix, buffers[1]);
      const Index low = item % group_panels * kPanel;
      const Span filters{item / group_panels * outputs + low, least(kPanel, outputs - low)};
      pack_by_filter(walk, w, filters, buffers[0]);
      panels.transform(buffers[0], out + item * panels.transformed_size);
    });
  }

  void operator()(const float* x, Filters w, const Epilogue& epilogue, float* y,
                  int threads) const {
    if (!w.panels && panel_floats()) {
      float* transformed = shared_scratch(0, panel_floats());
      transform_filters(w, transformed, threads);
      w.panels = transformed;
    }
    const DirectSums direct{rows.c, x, w, repeats};
    // A band of panels is emitted at once, because long writes are faster.
    const Index band = least(group_panels * kPanel, kProducts > 1 ? 64 : 128);
    const PlaneSize gathered(block, depth), summed(block, band);
    const Index pieces = pieces_for(groups * blocks, threads, group_panels);
    float* ahead = nullptr;
    const bool in_place = rows.scheme.is_pointwise();
    if (!in_place && pieces > 1 && groups * blocks == 1 &&
        kProducts * gathered.plane <= kAheadFloats) {
      ahead = shared_scratch(1, kProducts * gathered.plane);
      rows.share_out(threads, [&](Index first, Index count) {
        rows.gather(x, first, count, {0, rows.inputs}, gathered.at(ahead).from(first, 0));
      });
    }

    const Index sizes[] = {ahead || in_place ? 0 : kProducts * gathered.plane,
                           kProducts * summed.plane, panels.packed_size, panels.line_size,
                           walk_size};
    share(groups * blocks * pieces, threads, sizes, [&](Index item, float** buffers) {
      const Index piece = item % pieces, group = item / pieces / blocks;
      const Index first = item / pieces % blocks * block, count = least(block, rows.all - first);
      const Span channels{group * rows.inputs, rows.inputs};
      const auto room = gathered.at(ahead ? ahead : buffers[0]), sums = summed.at(buffers[1]);
      if (!ahead && !in_place) rows.gather(x, first, count, channels, room);
      const Planes<const float> in =
          in_place ? pixel_rows(x, rows.c.in_channels).from(first, channels.first) : room;

      const FilterWalk<Scheme> walk(rows.scheme, rows.inputs, panels.matrix, buffers[4]);
      const Scheme own = rows.scheme;  // copies, which the stores cannot alias
      const Epilogue e = epilogue;
      const Index high = least(outputs, group_panels * (piece + 1) / pieces * kPanel);
      for (Index low = group_panels * piece / pieces * kPanel; low < high; low += band) {
        const Span filters{group * outputs + low, least(band, high - low)};
        if (w.panels) {
          const Index at = (group * group_panels + low / kPanel) * panels.transformed_size;
          panels.multiply_transformed(in, count, w.panels + at, filters.count, sums);
        } else {
          for (Index k = 0; k < filters.count; k += kPanel) {
            const Span panel{filters.first + k, least(kPanel, filters.count - k)};
            pack_by_filter(walk, w, panel, buffers[2]);
            panels.multiply_packed(in, count, buffers[2], panel.count, buffers[3], sums.from(0, k));
          }
        }
        rows.each(first, count, [&](Index row, Site s) {
          own.emit(sums.row(row), sums.plane, s, filters, e, y, direct);
        });
      }
    });
  }
};

template <class Scheme>
Forward(Rows<Scheme>) -> Forward<Scheme>;

}  // namespace
}  // namespace dudley::cpu

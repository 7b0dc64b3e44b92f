// The right operand of the products: a slice of a panel of filters, with a matrix for each of each
// cell's points. The weight gradient's sums have the same form, and go the other way.
#pragma once

#include "packing.h"

namespace dudley::cpu {
namespace {

struct Panels {
  static constexpr Index kMostFloats = 512;  // of a matrix, at a time

  const Tiling& t;
  const Packing packing{t};
  const Index size = t.matrices * t.matrix;

  Grid taps_of(const Cell& cell, const float* packed, Index k) const {
    const Index line = t.c.kernel_w * t.matrix;
    return {const_cast<float*>(packed),
            cell.down.first_tap * line + cell.across.first_tap * t.matrix + k,
            t.down.tap_step * line,
            t.across.tap_step * t.matrix,
            cell.down.taps,
            cell.across.taps};
  }

  Points points_of(const Cell& cell, const float* matrices, Index k) const {
    return {{const_cast<float*>(matrices), cell.matrix(0, 0) * t.matrix + k,
             cell.across.points.count * t.matrix, t.matrix, cell.down.points, cell.across.points},
            0};
  }

  // Calls visit(cell, first float of its matrices, count), for as many as a transform takes.
  template <class Visit>
  DUDLEY_INLINE void each_chunk(const Phase& phase, Index slice, Visit visit) const {
    const Index floats = part(slice, t.slice, t.inputs).count * t.panel;
    const Index most_floats =
        t.down.direct || t.across.direct ? kMostFloats : Transforms::kMaxWidth;
    for (Index index = phase.cells.first; index < phase.cells.end(); ++index) {
      for (Index k = 0; k < floats; k += most_floats) {
        visit(t.cells[index], k, least(most_floats, floats - k));
      }
    }
  }

  void transform(const float* packed, const Phase& phase, Index slice, float* out) const {
    each_chunk(phase, slice, [&](const Cell& cell, Index k, Index width) {
      t.transforms.to_points(&Tile::of_taps, taps_of(cell, packed, k), points_of(cell, out, k), 1,
                             width);
    });
  }

  Index start(Index group, Index panel, Index slice) const {
    return ((group * t.panels + panel) * t.slices + slice) * size;
  }

  void transform_all(Filters w, float* out, int threads) const {
    const Index sizes[] = {t.direct ? 0 : packing.size};
    share(t.groups * t.panels * t.slices, threads, sizes, [&](Index item, float** buffers) {
      const Index slice = item % t.slices, panel = item / t.slices % t.panels;
      float* own = out + item * size;
      packing.pack(w, item / t.slices / t.panels, slice, panel, t.direct ? own : buffers[0]);
      if (t.direct) return;
      for (const Phase& phase : t.phases) {
        transform(buffers[0], phase, slice, own + phase.matrices.first * t.matrix);
      }
    });
  }

  template <class Visit>
  static DUDLEY_INLINE void each_of(const Grid& grid, Visit visit) {
    for (Index i = grid.lines.first; i < grid.lines.end(); ++i) {
      for (Index j = grid.columns.first; j < grid.columns.end(); ++j) {
        visit(i, j, grid.values + (grid.corner + i * grid.down + j * grid.across));
      }
    }
  }

  // From sums at the points to packed taps, and whether all are finite.
  //
  // A tap whose inputs and deltas never meet is left with the rounding of sums that cancel. Adam
  // would scale that up to a step, so whatever is that small becomes zero.
  bool fold(const float* sums, Index slice, float* packed) const {
    constexpr float kRounding = 0x1p-16f;  // of the mean term
    Ints spoilt{};
    each_chunk(t.phases[0], slice, [&](const Cell& cell, Index first, Index width) {
      const Points in = points_of(cell, sums, first);
      const Grid out = taps_of(cell, packed, first);
      t.transforms.from_points(&Tile::to_taps, in, out, 1, width);
      const float share = kRounding / (in.lines.count * in.columns.count);
      Vec noise[kMostFloats / kLanes];
      const Index vectors = width / kLanes;
      for (Index k = 0; k < vectors; ++k) noise[k] = Vec{};
      each_of(in, [&](Index i, Index j, const float* point) {
        const float factor = share * t.down.tile->largest[i] * t.across.tile->largest[j];
        _Pragma("GCC unroll 4") for (Index k = 0; k < vectors; ++k) noise[k] +=
            magnitude(load(point + k * kLanes)) * factor;
      });
      for (Index k = 0; k < vectors; ++k) spoilt |= Ints(magnitude(noise[k])) >= kInfinityBits;
      each_of(out, [&](Index, Index, float* tap) {
        _Pragma("GCC unroll 4") for (Index k = 0; k < vectors; ++k, tap += kLanes) {
          store(tap, magnitude(load(tap)) < noise[k] ? Vec{} : load(tap));
        }
      });
    });
    return !any_lane(spoilt);
  }
};

}  // namespace
}  // namespace dudley::cpu

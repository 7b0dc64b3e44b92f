// One axis of a pass, which turns sources into results: x into y, or backward, dy into dx.
//
// Result j * phases + phase_of(tap) takes source j * step + offset_of(tap). So the input gradient
// is a conv of stride 1 for each phase of the layer's stride, and nothing is scattered.
#pragma once

#include "transforms.h"

namespace dudley::cpu {
namespace {

struct Axis {
  Index sources, results, kernel, stride, padding, dilation;
  bool backward;
  Index step = backward ? 1 : stride, phases = backward ? stride : 1;
  Index length = ceil_div(results, phases);  // of a phase
  Index origin = offset_of(backward ? kernel - 1 : 0);
  Index reach = offset_of(backward ? 0 : kernel - 1) - origin;

  static Axis of(Index size, Index out_size, Index kernel, Index stride, Index padding,
                 Index dilation, bool backward) {
    if (kernel == 1) dilation = 1;
    // With one output any stride will do, and this one wastes no product on padding.
    if (out_size == 1) stride = !backward ? 1 : dilation == 1 ? kernel : least(stride, size);
    if (backward) return {out_size, size, kernel, stride, padding, dilation, true};
    return {size, out_size, kernel, stride, padding, dilation, false};
  }

  Index phase_of(Index tap) const {
    return backward ? ((tap * dilation - padding) % stride + stride) % stride : 0;
  }

  Index offset_of(Index tap) const {
    return backward ? (phase_of(tap) + padding - tap * dilation) / stride
                    : tap * dilation - padding;
  }

  bool reads_padding() const {
    return origin < 0 || (length - 1) * step + origin + reach >= sources;
  }

  // Whether the taps fall into evenly spaced strands, one for each phase of the stride.
  bool has_strands() const { return stride <= kernel && (stride == 1 || dilation == 1); }
};

// Some taps that one tile's products stand for: a piece of a strand, or directly, a single tap.
struct AxisCell {
  Index phase, slot;  // of its results, and of its sources
  Index shift;        // from a tile's position in the canvas to that of these sources
  Index first_tap;    // which the filter may lack
  Span taps, points;  // that it has, and at which its products are not zero
};

// Pixels `spacing` apart, of which `kept` lie in the image.
struct Lattice {
  Index first, spacing;
  Span kept;
};

// An axis cut into tiles. A dilated one's tiles interleave, `gap` of them at a time.
//
// A canvas holds a block's transformed sources, in a slot for each phase of a forward stride. The
// pieces of a long strand are a tile apart, so they share those. The direct way's positions in the
// canvas are the source's pixels themselves.
struct TiledAxis : Axis {
  const Tile* tile;
  bool direct = tile->is_direct();
  Index gap = direct ? 1 : dilation, slots = direct ? 1 : step, advance = direct ? step : 1;
  Index tiles = length / (tile->results * gap) * gap + least(gap, length % (tile->results * gap));
  Index pieces = reach / (dilation * step) / tile->taps + 1;
  Index halo = direct ? reach : (pieces - 1) * gap;
  Index tap_step = backward ? -stride : stride;

  bool is_possible() const {
    return direct || (kernel > stride && (pieces == 1 || tile->taps == tile->results));
  }

  Index positions(Index count) const { return (count - 1) * advance + 1 + halo; }

  Index start(Index index) const {
    return gap == 1 ? index * tile->results : index / gap * gap * tile->results + index % gap;
  }

  // Of `count` positions, `gap` apart, from this one of a block that starts at tile `first`.
  DUDLEY_INLINE Lattice sources_at(Index first, Index position, Index count, Index slot) const {
    const Index pixel =
        origin + (direct ? first * step + position : start(first + position) * step);
    const Index spacing = gap * slots, elements = count * tile->results + tile->taps - 1;
    return {pixel + slot, spacing, within(sources, pixel + slot, elements, spacing)};
  }

  DUDLEY_INLINE Lattice results_at(Index index, Index count, Index phase) const {
    const Index pixel = start(index) * phases + phase, spacing = gap * phases;
    return {pixel, spacing, within(results, pixel, count * tile->results, spacing)};
  }

  // Padding included.
  Span sources_of(Span block) const {
    const Lattice low = sources_at(block.first, 0, 1, 0);
    const Lattice high = sources_at(block.first, positions(block.count) - 1, 1, slots - 1);
    return {low.first, high.first + (tile->points - 1) * high.spacing + 1 - low.first};
  }

  // With those past the image's end.
  Span results_of(Span block) const {
    return {start(block.first) * phases, round_up(block.count, gap) * tile->results * phases};
  }

  // Calls visit(first, count) for runs of the first `total` tiles or positions, each `gap` apart.
  template <class Visit>
  DUDLEY_INLINE void each_run(Index total, Index longest, Visit visit) const {
    for (Index low = 0; low < total; low += longest * gap) {
      for (Index first = low; first < least(total, low + gap); ++first) {
        visit(first, least(longest, gap == 1 ? total - first : ceil_div(total - first, gap)));
      }
    }
  }

  template <class Visit>
  void each_cell(Visit visit) const {
    for (Index tap = 0; tap < kernel && direct; ++tap) {
      visit(AxisCell{phase_of(tap), 0, offset_of(tap) - origin, tap, {0, 1}, {0, 1}});
    }
    for (Index strand = 0; strand < stride && !direct; ++strand) {
      const Index count = ceil_div(kernel - strand, stride);
      const Index lowest = backward ? strand + (count - 1) * stride : strand;  // in offset
      const Index lead = backward ? (offset_of(lowest) - origin) / dilation : 0;
      for (Index piece = 0; piece < pieces; ++piece) {
        const Index skipped = piece * tile->taps - lead;
        const Span taps = within(count, skipped, tile->taps);
        const Index low = taps.first > 0, high = tile->points - (taps.end() < tile->taps);
        if (!taps.count) continue;
        visit(AxisCell{phase_of(lowest),
                       backward ? 0 : strand,
                       piece * gap,
                       lowest + skipped * tap_step,
                       taps,
                       {low, high - low}});
      }
    }
  }
};

}  // namespace
}  // namespace dudley::cpu

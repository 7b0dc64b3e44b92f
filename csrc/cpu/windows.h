// Which pixels of its source each result of a pass depends on.
#pragma once

#include "tiling.h"

namespace dudley::cpu {
namespace {

// Along one axis: windows of `side` pixels, `spacing` apart. Backward, one gives a result for each
// phase of the stride. Where that does not divide the kernel, the later phases have a shorter sort.
struct WindowRow {
  Index count, side, spacing, step;
  Index padding;  // before the source's first pixel
  Index yield;    // results of a window
  Index cropped;  // those of the first that lie before the first pixel

  static int sorts(const Axis& a) { return a.backward && a.kernel % a.stride ? 2 : 1; }

  static WindowRow of(const Axis& a, int sort) {
    if (!a.backward) return {a.results, a.kernel, a.dilation, a.stride, a.padding, 1, 0};
    const Index side = ceil_div(a.kernel, a.stride) - sort, reach = (side - 1) * a.dilation;
    const Index skipped = least(a.padding / a.stride, reach),
                cropped = a.padding - skipped * a.stride;
    const Index count = ceil_div(a.results + cropped - sort * (a.kernel % a.stride), a.stride);
    return {most(1, count), side, a.dilation, 1, reach - skipped, a.stride, cropped};
  }

  static int sort_of(const Axis& a, Index result) {
    return sorts(a) > 1 && (result + a.padding) % a.stride >= a.kernel % a.stride;
  }

  // With the padding.
  Index extent(Index sources) const {
    return most(padding + sources, count * step + (side - 1) * spacing + 1);
  }

  // Whether some hold no pixel whose place is a multiple of the step.
  bool overshoots(Index sources) const {
    const auto misses = [&](Index index) {
      const Index first = index * step - padding;
      const Span real = within(sources, first, side, spacing);
      return !real.count ||
             round_up(first + real.first * spacing, step) > first + (real.end() - 1) * spacing;
    };
    for (Index k = 0; k < least(count, side * spacing); ++k) {
      if (misses(k) || misses(count - 1 - k)) return true;
    }
    return false;
  }
};

struct Windows {
  WindowRow down, across;
  Index count = down.count * across.count, side = down.side * across.side;

  static int sorts(const Shape& s) { return WindowRow::sorts(s.down) * WindowRow::sorts(s.across); }

  static Windows of(const Shape& s, int sort) {
    const int wide = WindowRow::sorts(s.across);
    return {WindowRow::of(s.down, sort / wide), WindowRow::of(s.across, sort % wide)};
  }

  // The conv whose same pass turns channels-last windows into their results.
  Conv lone(const Shape& s, Index batch) const {
    Conv c = s.c;
    c.batch = batch, c.dilation_h = c.dilation_w = 1, c.planar_input = c.planar_output = false;
    c.stride_h = s.down.stride, c.stride_w = s.across.stride;
    c.height = s.backward ? down.yield : down.side,
    c.width = s.backward ? across.yield : across.side;
    c.out_height = s.backward ? down.side : 1, c.out_width = s.backward ? across.side : 1;
    c.pad_h = (c.out_height - 1) * c.stride_h, c.pad_w = (c.out_width - 1) * c.stride_w;
    return c;
  }
};

}  // namespace
}  // namespace dudley::cpu

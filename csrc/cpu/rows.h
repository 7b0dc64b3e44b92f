// What the three passes share, for any scheme: transform a block of rows, multiply, transform back.
//
// An operand that several items of work need is transformed ahead, once, if the result can stay in
// the last-level cache. Otherwise each item transforms its own share just before it multiplies.
//
// Each result is summed by one thread in an order that only the shape decides, so it repeats bit
// for bit with any number of threads.
#pragma once

#include "direct.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

constexpr Index kAheadFloats = 1 << 20;

// A matrix for each product, `plane` floats apart, whose rows are `stride` apart.
template <class Float>
struct Planes {
  Float* values;
  Index stride, plane;

  Float* row(Index index) const { return values + index * stride; }
  Planes from(Index first_row, Index column) const {
    return {row(first_row) + column, stride, plane};
  }
  operator Planes<const float>() const { return {values, stride, plane}; }
};

// Images as they are, which will do for a product's left operand.
Planes<const float> pixel_rows(const float* images, Index channels) {
  return {images, channels, 0};
}

// The size of such planes, whose rows have room to be read and written in whole vectors.
struct PlaneSize {
  Index stride, plane;

  PlaneSize(Index rows, Index columns)
      : stride(spread(columns + kLanes)), plane(spread(rows * stride)) {}
  template <class Float>
  Planes<Float> at(Float* values) const {
    return {values, stride, plane};
  }
};

// A result's gradient: images, or all their rows, transformed ahead.
struct Deltas {
  const float* values;
  bool transformed;
};

template <class Scheme>
struct Rows {
  static constexpr int kProducts = Scheme::kSide * Scheme::kSide;
  static constexpr bool kTransforms = kProducts > 1;

  const Scheme scheme;
  const Conv& c = scheme.c;
  const Index inputs = c.in_channels / c.groups, outputs = c.out_channels / c.groups;
  const Index cells = scheme.cells(), per_sample = scheme.rows_h() * scheme.rows_w();
  const Index all = c.batch * per_sample;

  // Enough rows to repay fetching the filters for them, and where they are short, what L2 holds.
  static Index block(Index rows, Index width) {
    const Index wanted = kTransforms ? 64 : least(256, most(128, (1 << 16) / width));
    return ceil_div(rows, ceil_div(rows, wanted));
  }

  // The gradients take this many input channels at a time.
  Index slice_width() const { return least(inputs, round_up(ceil_div(128, cells), 16)); }

  // Calls visit(index in the block, site).
  template <class Visit>
  DUDLEY_INLINE void each(Index first, Index count, Visit visit) const {
    const Index height = scheme.rows_h(), width = scheme.rows_w();
    Site s{first / per_sample, first / width % height, first % width};
    for (Index row = 0; row < count; ++row) {
      visit(row, s);
      if (++s.x < width) continue;
      s.x = 0;
      if (++s.y == height) s.y = 0, ++s.sample;
    }
  }

  void gather(const float* x, Index first, Index count, Span channels, Planes<float> out) const {
    const Scheme own = scheme;  // a copy, which the stores cannot alias
    each(first, count,
         [&](Index row, Site s) { own.gather(x, s, channels, out.row(row), out.plane); });
  }

  void absorb(const float* dy, Index first, Index count, Span filters, Planes<float> out) const {
    const Scheme own = scheme;
    each(first, count,
         [&](Index row, Site s) { own.absorb(dy, s, filters, out.row(row), out.plane); });
  }

  // Calls work(first, count) for all the rows, a few at a time, on all the threads.
  template <class Work>
  void share_out(int threads, Work work) const {
    constexpr Index kStep = 8;
    share(ceil_div(all, kStep), threads,
          [&](Index item) { work(item * kStep, least(kStep, all - item * kStep)); });
  }

  PlaneSize all_deltas() const { return {all, c.out_channels}; }

  // Transformed ahead where several slices of channels read them.
  Deltas shared_deltas(const float* dy, int threads) const {
    const Index floats = kProducts * all_deltas().plane;
    if (!kTransforms || inputs <= slice_width() || floats > kAheadFloats) return {dy, false};
    float* out = shared_scratch(1, floats);
    share_out(threads, [&](Index first, Index count) {
      absorb(dy, first, count, {0, c.out_channels}, all_deltas().at(out).from(first, 0));
    });
    return {out, true};
  }

  // Some transformed deltas: in `dy` itself if it has them, or else made in `room`.
  Planes<const float> deltas(Deltas dy, Index first, Index count, Span filters,
                             Planes<float> room) const {
    if (dy.transformed) return all_deltas().at(dy.values).from(first, filters.first);
    absorb(dy.values, first, count, filters, room);
    return room;
  }
};

}  // namespace
}  // namespace dudley::cpu

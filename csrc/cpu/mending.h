// Gives results, just before the epilogue, the values that PyTorch's plain sums would.
//
// Winograd's rounding depends on a result's place in its tile, and is in proportion to the tile's
// largest. So repeated windows get their kind's result. A result so small that its sign is in doubt
// is summed again, because a wrong sign before an activation changes gradients by far more than
// itself. An infinity spoils its whole tile, and makes the sample unfit.
#pragma once

#include "repeats.h"
#include "tally.h"

namespace dudley::cpu {
namespace {

// One result, in double precision, without the taps that fall on padding.
struct PlainSum {
  const Shape& s;
  const float* source;
  Filters w;
  Index inputs = s.source.channels / s.c.groups, outputs = s.result.channels / s.c.groups;

  float operator()(Index sample, Index y, Index x, Index channel) const {
    const Index group = channel / outputs, length = s.taps * s.c.in_channels / s.c.groups;
    const Index first =
        s.backward ? group * inputs * length + channel % outputs * s.taps : channel * length;
    const float* scales = w.scale && s.backward ? w.scale + group * inputs : nullptr;
    double total = 0;
    for (Index i = 0; i < s.c.kernel_h; ++i) {
      const Index line = source_of(s.down, y, i);
      for (Index j = 0; j < s.c.kernel_w && line >= 0 && total == total; ++j) {
        const Index column = source_of(s.across, x, j);
        if (column < 0) continue;
        total += dot(source + s.source.at(sample, line, column, group * inputs),
                     w.v + first + i * s.c.kernel_w + j, s.backward ? length : s.taps, scales);
      }
    }
    return total * (w.scale && !s.backward ? w.scale[channel] : 1);
  }

  static Index source_of(const Axis& a, Index result, Index tap) {
    const Index index =
        a.backward ? result / a.phases + a.offset_of(tap) : result * a.step + a.offset_of(tap);
    return (!a.backward || a.phase_of(tap) == result % a.phases) && index < a.sources ? index : -1;
  }

  double dot(const float* pixel, const float* weights, Index step, const float* scales) const {
    const auto term = DUDLEY_LAMBDA(Index k) {
      return double{pixel[k * s.source.channel_step]} * weights[k * step] *
             (scales ? scales[k] : 1);
    };
    double even = 0, odd = 0;
    for (Index k = 0; k + 1 < inputs; k += 2) even += term(k), odd += term(k + 1);
    return even + odd + (inputs % 2 ? term(inputs - 1) : 0);
  }
};

// Some results of one phase of a sample, before the bias.
struct Results {
  Index sample;
  Lattice lines, columns;
  Span channels;
  Sheet sheet;
};

struct Mending {
  static constexpr float kDoubtful = 0x1p-16f;       // share of a tile's largest
  static constexpr std::int32_t kHuge = 0x5A000000;  // 2^53, as bits, in whose order NaN comes last

  const Shape& s;
  const PlainSum sum;
  const Epilogue& e;
  std::uint8_t* const unfit;  // a flag a sample
  const Repeats* const repeats;
  const int sorts = Windows::sorts(s);
  // An input gradient has signs that count only as a transposed conv.
  const bool signs_count = !s.backward || e.bias || (e.activates && !e.mask && !e.signs);

  bool is_unfit(Index sample) const { return __atomic_load_n(unfit + sample, __ATOMIC_RELAXED); }

  // For a run of whole tiles, which came from `points`.
  void mend(const Results& r, const Transforms& tile, const Points& points, Index tiles) const {
    const Index high = tile.down.results, wide = tile.across.results;
    // A short piece's transform takes in pixels that no result depends on. This point shows them.
    const float* inner =
        points.values + (points.corner + (high > 1) * points.down + (wide > 1) * points.across);
    for (Index k = 0; k < r.channels.count; k += kLanes) {
      const Vec bias = bias_of(e, r.sample, r.channels.first + k, r.channels.count - k);
      for (Index n = 0; n < tiles; ++n) {
        Ints largest = Ints(magnitude(load(inner + n * points.next + k))),
             smallest = Ints{} + kHuge;
        for (Index i = 0; i < high; ++i) {
          const float* value = r.sheet.at(i, n * wide) + k;
          const Index real = i < r.lines.kept.count ? r.columns.kept.count - n * wide : 0;
          for (Index j = 0; j < wide; ++j, value += r.sheet.across) {
            const Ints bits = Ints(magnitude(load(value) + bias));
            largest = largest > bits ? largest : bits;
            if (j < real) smallest = smallest < bits ? smallest : bits;
          }
        }
        const Vec limit = Vec(largest) * (signs_count ? kDoubtful : 0);
        if (__builtin_expect(!any_lane((Vec(smallest) < limit) | (largest >= kHuge)), 1)) continue;
        if (any_lane(largest >= kHuge))
          return __atomic_store_n(unfit + r.sample, 1, __ATOMIC_RELAXED);
        settle(r, {n * wide, least(wide, r.columns.kept.count - n * wide)}, k, bias, limit);
      }
    }
    if (repeats) copy_repeats(r);
  }

  // The labels of these results' windows.
  struct Labels {
    const Repeats& found;
    Index first, down, across;  // in `found.labels`
    Index place, size;          // of the results among a kind's, and of those
    Word at(Index i, Index j) const { return found.labels[first + i * down + j * across]; }
  };

  Labels labels_of(const Results& r) const {
    const int high = WindowRow::sort_of(s.down, r.lines.first),
              wide = WindowRow::sort_of(s.across, r.columns.first);
    const Index item = r.sample * s.c.groups + r.channels.first / s.outputs;
    const Repeats& found = repeats[item * sorts + high * WindowRow::sorts(s.across) + wide];
    if (!found.labels) return {found, 0, 0, 0, 0, 0};
    const WindowRow down = WindowRow::of(s.down, high), across = WindowRow::of(s.across, wide);
    const Index y = r.lines.first + down.cropped, x = r.columns.first + across.cropped;
    return {
        found,
        y / down.yield * across.count + x / across.yield,
        r.lines.spacing / down.yield * across.count,
        r.columns.spacing / across.yield,
        (y % down.yield * across.yield + x % across.yield) * s.result.channels + r.channels.first,
        down.yield * across.yield * s.result.channels};
  }

  void copy_repeats(const Results& r) const {
    const Labels labels = labels_of(r);
    if (!labels.found.labels || is_unfit(r.sample)) return;
    for (Index i = 0; i < r.lines.kept.count; ++i) {
      for (Index j = 0; j < r.columns.kept.count; ++j) {
        const Word label = labels.at(i, j);
        if (label == Repeats::kUnique) continue;
        const Index from = (Index{label} - 1) * labels.size + labels.place;
        for (Index k = 0; k < r.channels.count; k += kLanes) {
          store(r.sheet.at(i, j) + k,
                label ? load(labels.found.results + from + k, r.channels.count - k) : Vec{});
        }
      }
    }
  }

  __attribute__((noinline)) void settle(const Results& r, Span columns, Index k, Vec bias,
                                        Vec limit) const {
    if (is_unfit(r.sample)) return;
    static constexpr Repeats kNone;
    const Labels labels = repeats ? labels_of(r) : Labels{kNone, 0, 0, 0, 0, 0};
    for (Index i = 0; i < r.lines.kept.count; ++i) {
      for (Index j = columns.first; j < columns.end(); ++j) {
        if (labels.found.labels && labels.at(i, j) != Repeats::kUnique) continue;
        sum_again(sum, r, i, j, k, magnitude(load(r.sheet.at(i, j) + k) + bias) < limit);
      }
    }
  }

  static void sum_again(const PlainSum& sum, const Results& r, Index i, Index j, Index k,
                        Ints lanes) {
    if (!any_lane(lanes)) return;
    const Index y = r.lines.first + i * r.lines.spacing,
                x = r.columns.first + j * r.columns.spacing;
    for (Index lane = k; lane < least(r.channels.count, k + kLanes); ++lane) {
      if (lanes[lane - k]) r.sheet.at(i, j)[lane] = sum(r.sample, y, x, r.channels.first + lane);
    }
  }
};

// PyTorch's input gradient pads no deltas. The direct way's zeros give NaN with an infinite weight.
struct PaddingCheck {
  const PlainSum sum;
  mutable int finite = -1;  // whether the filters are, once that matters

  void mend(const Results& r) const {
    Vec all{};
    each_vector_of(
        r,
        DUDLEY_LAMBDA(Index, Index, Index, Vec value) { all = Vec(Ints(all) | (value != value)); });
    if (!any_lane(Ints(all))) return;
    if (__atomic_load_n(&finite, __ATOMIC_RELAXED) < 0) {
      __atomic_store_n(&finite, are_finite(sum.s.c, sum.w), __ATOMIC_RELAXED);
    }
    if (__atomic_load_n(&finite, __ATOMIC_RELAXED)) return;
    each_vector_of(r, [&](Index i, Index j, Index k, Vec value) {
      Mending::sum_again(sum, r, i, j, k, value != value);
    });
  }

  template <class Visit>
  static DUDLEY_INLINE void each_vector_of(const Results& r, Visit visit) {
    for (Index k = 0; k < r.channels.count; k += kLanes) {
      for (Index i = 0; i < r.lines.kept.count; ++i) {
        for (Index j = 0; j < r.columns.kept.count; ++j) visit(i, j, k, load(r.sheet.at(i, j) + k));
      }
    }
  }
};

}  // namespace
}  // namespace dudley::cpu

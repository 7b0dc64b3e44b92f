// A normalisation's pass: sums over parts of each set, a few factors from their totals, and results
// from the factors. The parts follow from the shape alone, so any number of threads gives the same.
#pragma once

#include "norms.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

// A set as lines of `fold` pixels, so that few or ragged channels still fill whole vectors.
struct Lines {
  Index fold = 1, length, pitch, count, per_part, parts;

  explicit Lines(const Norm& n) : length(n.channels), count(n.rows) {
    while (count % 2 == 0 && length < (length % kLanes ? 512 : 64)) {
      fold *= 2, length *= 2, count /= 2;
    }
    pitch = spread(length);
    per_part = ceil_div(count, ceil_div(count, least(most(count / 128, 128), 4096)));
    parts = ceil_div(count, per_part);
  }

  Span part(Index k) const { return {k * per_part, least(per_part, count - k * per_part)}; }

  // Calls body(offset, lanes, factors, sums) for each vector. Both tables have rows of `pitch`.
  template <int kFactors, int kSums, class Body>
  DUDLEY_INLINE void sweep(Index set, Span span, const float* factors, float* sums,
                           Body body) const {
    constexpr Index kAtOnce = 4;
    const Index end = span.first + span.count, step = length, apart = pitch;
    for (Index k = 0; k < kSums * apart; k += kLanes) store(sums + k, Vec{});
    for (Index line = span.first; line < end; line += kAtOnce) {
      const Index start = (set * count + line) * step, lines = least(kAtOnce, end - line);
      each_vector(
          step, DUDLEY_LAMBDA(Index k, Index lanes) {
            Vec f[kFactors + 1], s[kSums + 1] = {};
            DUDLEY_UNROLL for (int i = 0; i < kFactors; ++i) f[i] = load(factors + i * apart + k);
            for (Index j = 0; j < lines; ++j) body(start + j * step + k, lanes, f, s);
            DUDLEY_UNROLL for (int i = 0; i < kSums; ++i) {
              store(sums + i * apart + k, load(sums + i * apart + k) + s[i]);
            }
          });
    }
  }
};

template <int kFactors, int kSums>
class Sweeps {
 public:
  struct Totals {
    double of[kSums];
  };

  const Norm n;
  const Lines lines;

  explicit Sweeps(const Norm& norm) : n(norm), lines(norm) {
    const Index tables = n.sets * (kFactors + lines.parts * kSums) * lines.pitch;
    memory = scratch(-1, 0, tables + n.sets * n.channels * Index(sizeof(Totals) / 4));
    all_totals = reinterpret_cast<Totals*>(memory + tables);
  }

  float* factors(Index set) const {
    return memory + set * (kFactors + lines.parts * kSums) * lines.pitch;
  }
  float* sums(Index set, Index part) const {
    return factors(set) + (kFactors + part * kSums) * lines.pitch;
  }
  Totals* totals(Index set) const { return all_totals + set * n.channels; }

  void set_factor(Index set, int factor, Index channel, float value) const {
    float* row = factors(set) + factor * lines.pitch;
    for (Index k = channel; k < lines.length; k += n.channels) row[k] = value;
  }

  // Calls add(channel's totals, its first sum in a part, the number of values in that sum).
  template <class Add>
  DUDLEY_INLINE void add_up(Index set, Add add) const {
    Totals* const found = totals(set);
    for (Index c = 0; c < n.channels; ++c) found[c] = {};
    for (Index part = 0; part < lines.parts; ++part) {
      const double values = lines.part(part).count;
      for (Index pixel = 0; pixel < lines.fold; ++pixel) {
        const float* const first = sums(set, part) + pixel * n.channels;
        for (Index c = 0; c < n.channels; ++c) add(c, found[c].of, first + c, values);
      }
    }
  }

  template <class Prepare, class Sum, class Settle, class Apply>
  void run(int threads, bool needs_sums, Prepare prepare, Sum sum, Settle settle,
           Apply apply) const {
    const Index parts = lines.parts, summed = needs_sums ? parts : 0;
    const auto begin = [&](Index set) {
      for (Index k = 0; k < kFactors * lines.pitch; k += kLanes) store(factors(set) + k, Vec{});
      prepare(set);
    };
    if (n.sets * n.rows * n.channels < 1 << 15) threads = 1;
    if (n.sets % threads == 0 || n.sets >= 4 * threads) {
      // A whole set at a time, which is then still in cache for its second sweep.
      return share(n.sets, threads, [&](Index set) {
        begin(set);
        for (Index part = 0; part < summed; ++part) sum(set, part);
        settle(set);
        for (Index part = 0; part < parts; ++part) apply(set, part);
      });
    }
    share(n.sets, threads, begin);
    share(n.sets * summed, threads, [&](Index k) { sum(k / parts, k % parts); });
    share(n.sets, threads, settle);
    share(n.sets * parts, threads, [&](Index k) { apply(k / parts, k % parts); });
  }

 private:
  float* memory;
  Totals* all_totals;
};

}  // namespace
}  // namespace dudley::cpu

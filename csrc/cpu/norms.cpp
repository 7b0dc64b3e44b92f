// BatchNorm, InstanceNorm and GroupNorm with their activation, by the formulas of
// autograd/normalisation.py. Compiled once for each instruction set, as DUDLEY_NORMS.
#include "norm_sweeps.h"

namespace dudley::cpu {
namespace {

// Every pass's first factors. The gain is the scale times the weight.
enum { kCentre, kGain, kShift, kInverse, kCommon };

// `value` times the activation's derivative, which each pass works out anew in place of a mask.
// A comparison with the product, unlike a sum with it, rounds alike wherever it is inlined.
DUDLEY_INLINE Vec gated(Vec value, Vec centred, const Vec* f, float slope) {
  const Vec product = centred * f[kGain], threshold = -f[kShift];
  if (slope == 0) return product <= threshold ? Vec{} : value;
  return product > threshold ? value : value * slope;
}

template <class Float>
struct Statistics {
  Float* values;
  Index channels;

  Float& operator()(Index set, Statistic which, Index channel) const {
    return values[(set * kStatistics + which) * channels + channel];
  }
};

template <class Pass, class Float>
void set_common_factors(const Pass& pass, Statistics<Float> kept, Index set) {
  for (Index c = 0; c < kept.channels; ++c) {
    pass.set_factor(set, kCentre, c, kept(set, kMean, c));
    pass.set_factor(set, kGain, c, kept(set, kScale, c) * kept(set, kWeight, c));
    pass.set_factor(set, kShift, c, kept(set, kBias, c));
    pass.set_factor(set, kInverse, c, kept(set, kScale, c));
  }
}

void normalise(Norm n, const float* x, NormVectors v, float* statistics, float* y, int threads) {
  // Each part sums about a pivot of its own, so that a large mean does not drown the variance.
  enum { kPivot, kDeviations, kSquares, kSums };
  const Sweeps<kCommon, kSums> pass(n);
  const Statistics<float> kept{statistics, n.channels};
  const Lines& lines = pass.lines;

  const auto sum = [&](Index set, Index part) {
    float* const pivots = pass.sums(set, part);
    const Span span = lines.part(part), start{span.first, least(span.count, 16)};
    const float share = 1.0f / start.count;
    lines.sweep<0, 1>(
        set, start, nullptr, pivots, DUDLEY_LAMBDA(Index at, Index lanes, Vec*, Vec * s) {
          s[0] += load(x + at, lanes) * share;
        });
    lines.sweep<1, 2>(
        set, span, pivots, pivots + lines.pitch,
        DUDLEY_LAMBDA(Index at, Index lanes, Vec * pivot, Vec * s) {
          const Vec deviation = load(x + at, lanes) - *pivot;
          s[0] += deviation, s[1] += deviation * deviation;
        });
  };

  const double count = n.rows * n.width, per_value = 1 / count, correction = count / (count - 1);
  const auto keep = [&](Index set, Span group, double mean, double variance) {
    const float scale = 1 / __builtin_sqrt(variance + v.eps);
    for (Index c = group.first; c < group.first + group.count; ++c) {
      kept(set, kMean, c) = mean, kept(set, kScale, c) = scale;
      kept(set, kUnbiasedVariance, c) = variance * correction;
      kept(set, kWeight, c) = v.weight ? v.weight[c] : 1;
      kept(set, kBias, c) = v.bias ? v.bias[c] : 0;
    }
  };
  const auto measure = [&](Index set) {
    const float* const pivots = pass.sums(set, 0);
    // Takes sums of deviations from one point to another, which is `step` below it.
    const auto add_moved = [](double* total, double step, double values, double sum,
                              double squares) {
      total[kDeviations] += sum + values * step;
      total[kSquares] += squares + step * (2 * sum + values * step);
    };
    pass.add_up(set, [&](Index c, double* total, const float* s, double values) {
      const Index pitch = lines.pitch;
      add_moved(total, double(s[kPivot]) - pivots[c], values, s[pitch], s[2 * pitch]);
    });
    for (Index first = 0; first < n.channels; first += n.width) {
      double total[kSums] = {};
      for (Index c = first; c < first + n.width; ++c) {
        const double* own = pass.totals(set)[c].of;
        add_moved(total, double(pivots[c]) - pivots[first], n.rows, own[kDeviations],
                  own[kSquares]);
      }
      const double offset = total[kDeviations] * per_value;
      const double variance = total[kSquares] * per_value - offset * offset;
      keep(set, {first, n.width}, pivots[first] + offset, variance < 0 ? 0 : variance);
    }
  };
  const auto settle = [&](Index set) {
    if (!n.frozen) measure(set);
    for (Index c = 0; n.frozen && c < n.channels; ++c) {
      keep(set, {c, 1}, v.running_mean[c], v.running_var[c]);
    }
    set_common_factors(pass, kept, set);
  };

  const auto apply = [&](Index set, Index part) {
    const float slope = n.slope;
    lines.sweep<kInverse, 0>(
        set, lines.part(part), pass.factors(set), nullptr,
        DUDLEY_LAMBDA(Index at, Index lanes, Vec * f, Vec*) {
          const Vec centred = load(x + at, lanes) - f[kCentre];
          const Vec value = centred * f[kGain] + f[kShift];
          store(y + at, gated(value, centred, f, slope), lanes);
        });
  };
  pass.run(threads, !n.frozen, [](Index) {}, sum, settle, apply);

  if (n.frozen || !v.running_mean) return;
  const auto follow = [&](float& old, float now) {
    old = (1 - v.momentum) * old + v.momentum * now;
  };
  for (Index c = 0; c < n.channels; ++c) {
    follow(v.running_mean[c], kept(0, kMean, c));
    follow(v.running_var[c], kept(0, kUnbiasedVariance, c));
  }
  if (v.batches) ++*v.batches;
}

// The sums of d, d n, u, u n and d u. The backward pass has no u, and takes the first two.
enum { kD, kDN, kU, kUN, kDU };
// Factors of the results: one for a term of 1, and one for each of n, d and t.
enum { kOfOne = kCommon, kOfN, kOfD, kOfT, kMeanOfU, kMeanOfUN };

template <bool kTangent, bool kFrozen>
void derivative(Norm n, const float* x, const float* statistics, const float* dy, const float* u,
                float* d_dy, float* d_x, float* d_weight, float* d_bias, int threads) {
  constexpr int kSums = (kTangent ? kDU : kDN) + 1, kFactors = (kTangent ? kMeanOfUN : kOfN) + 1;
  const Sweeps<kFactors, kSums> pass(n);
  const Statistics<const float> kept{statistics, n.channels};
  const Lines& lines = pass.lines;
  const bool needs_sums = !kFrozen || d_weight;

  const auto sum = [&](Index set, Index part) {
    const float slope = n.slope;
    const auto add = DUDLEY_LAMBDA(Index at, Index lanes, Vec * f, Vec * s) {
      const Vec centred = load(x + at, lanes) - f[kCentre], normal = centred * f[kInverse];
      const Vec d = gated(load(dy + at, lanes), centred, f, slope);
      s[kD] += d, s[kDN] += d * normal;
      if constexpr (kTangent) {
        const Vec given = load(u + at, lanes);
        s[kU] += given, s[kUN] += given * normal, s[kDU] += d * given;
      }
    };
    lines.sweep<kCommon, kSums>(set, lines.part(part), pass.factors(set), pass.sums(set, part),
                                add);
  };

  // Leaves each channel's share of the weight's gradient in place of its sum of d n.
  const auto settle = [&](Index set) {
    if (!needs_sums) return;
    pass.add_up(set, [&](Index, double* total, const float* s, double) {
      DUDLEY_UNROLL for (int k = 0; k < kSums; ++k) total[k] += s[k * lines.pitch];
    });
    const double per_value = 1.0 / (n.rows * n.width);
    for (Index first = 0; first < n.channels; first += n.width) {
      double mean[kDU + 1] = {};  // with p in place of d
      for (Index c = first; !kFrozen && c < first + n.width; ++c) {
        DUDLEY_UNROLL for (int k = 0; k < kSums; ++k) {
          const double weight = k == kU || k == kUN ? 1 : kept(set, kWeight, c);
          mean[k] += weight * per_value * pass.totals(set)[c].of[k];
        }
      }
      const double r = kept(set, kScale, first), a = mean[kDN], b = mean[kUN];
      for (Index c = first; c < first + n.width; ++c) {
        if constexpr (kTangent) {
          pass.set_factor(set, kOfOne, c, r * r * b * mean[kD]);
          pass.set_factor(set, kOfN, c, r * r * (2 * a * b + mean[kD] * mean[kU] - mean[kDU]));
          pass.set_factor(set, kOfD, c, -r * r * b * kept(set, kWeight, c));
          pass.set_factor(set, kOfT, c, -r * r * a);
          pass.set_factor(set, kMeanOfU, c, mean[kU]);
          pass.set_factor(set, kMeanOfUN, c, b);
          double* own = pass.totals(set)[c].of;
          own[kDN] = r * (kFrozen ? own[kDU] : own[kDU] - mean[kU] * own[kD] - b * own[kDN]);
        } else {
          pass.set_factor(set, kOfOne, c, -r * mean[kD]);
          pass.set_factor(set, kOfN, c, -r * a);
        }
      }
    }
  };

  const auto apply = [&](Index set, Index part) {
    const float slope = n.slope;
    const auto fill = DUDLEY_LAMBDA(Index at, Index lanes, Vec * f, Vec*) {
      const Vec centred = load(x + at, lanes) - f[kCentre], normal = centred * f[kInverse];
      const Vec d = gated(load(dy + at, lanes), centred, f, slope);
      Vec result = kFrozen ? Vec{} : f[kOfOne] + f[kOfN] * normal;
      if constexpr (kTangent) {
        Vec t = load(u + at, lanes);
        if constexpr (!kFrozen) {
          t -= f[kMeanOfU] + f[kMeanOfUN] * normal;
          result += f[kOfD] * d + f[kOfT] * t;
        }
        store(d_dy + at, gated(f[kGain] * t, centred, f, slope), lanes);
      } else {
        result += f[kGain] * d;
      }
      store(d_x + at, result, lanes);
    };
    lines.sweep<kFactors, 0>(set, lines.part(part), pass.factors(set), nullptr, fill);
  };
  const auto prepare = [&](Index set) { set_common_factors(pass, kept, set); };
  pass.run(threads, needs_sums, prepare, sum, settle, apply);

  for (Index c = 0; d_weight && c < n.channels; ++c) {
    double of_weight = 0, of_bias = 0;
    for (Index set = 0; set < n.sets; ++set) {
      of_weight += pass.totals(set)[c].of[kDN], of_bias += pass.totals(set)[c].of[kD];
    }
    d_weight[c] = of_weight, d_bias[c] = kTangent ? 0 : of_bias;
  }
}

void backward(Norm n, const float* x, const float* statistics, const float* dy, float* dx,
              float* d_weight, float* d_bias, int threads) {
  const auto pass = n.frozen ? derivative<false, true> : derivative<false, false>;
  pass(n, x, statistics, dy, nullptr, nullptr, dx, d_weight, d_bias, threads);
}

void tangent(Norm n, const float* x, const float* statistics, const float* dy, const float* u,
             float* d_dy, float* d_x, float* d_weight, float* d_bias, int threads) {
  const auto pass = n.frozen ? derivative<true, true> : derivative<true, false>;
  pass(n, x, statistics, dy, u, d_dy, d_x, d_weight, d_bias, threads);
}

}  // namespace

const NormKernels DUDLEY_NORMS = {normalise, backward, tangent};

}  // namespace dudley::cpu

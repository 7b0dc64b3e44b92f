#include "head.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace dudley::cpu {
namespace {

// f and df/dh. The softplus is shifted by log 2, so that its penalty is the mean of f^2.
std::pair<double, double> bounded(double h, Bound bound) {
  if (bound == Bound::kTanh) return {std::tanh(h), std::pow(std::cosh(h), -2)};
  if (bound != Bound::kSoftplus) return {h, 1};
  const double decay = std::exp(-std::abs(h));
  return {(h < 0 ? h : 0) - std::log(0.5 + 0.5 * decay), (h < 0 ? 1 : decay) / (1 + decay)};
}

struct Moments {
  double mean = 0, variance = 0, squares = 0;

  Moments(Values scores, Bound bound) {
    const auto f = [&](Index k) { return bounded(scores.first[k], bound).first; };
    for (Index k = 0; k < scores.count; ++k) mean += f(k);
    mean /= scores.count;
    for (Index k = 0; k < scores.count; ++k) {
      const double value = f(k);
      variance += (value - mean) * (value - mean), squares += value * value;
    }
    variance /= scores.count;
  }
};

}  // namespace

void critic_head(const Objective& objective, Values real, Values fake, Values r1,
                 const double* multiplier_at, double multiplier, Terms terms, double* kept) {
  if (multiplier_at) multiplier = *multiplier_at;
  const Moments of_real(real, objective.bound), of_fake(fake, objective.bound);
  const double squares = of_real.squares + of_fake.squares, count = real.count + fake.count;
  double penalty = 0, slope = 0;
  if (objective.bound == Bound::kSoftplus) {
    penalty = squares / count, slope = 2 / count;
  } else if (objective.bound != Bound::kNone) {
    const double divisor = objective.sums_squares ? 1 : count, size = std::sqrt(squares / divisor);
    penalty = (size - objective.gamma) * (size - objective.gamma);
    slope = size == 0 ? 0 : 2 * (size - objective.gamma) / (size * divisor);
  }
  const double gap = of_real.mean - of_fake.mean, variance = of_real.variance + of_fake.variance;
  const double r1_mean =
      r1.count ? std::accumulate(r1.first, r1.first + r1.count, 0.0) / r1.count : 0;
  *terms.loss =
      multiplier * penalty + objective.dv_weight * variance + objective.r1_weight * r1_mean - gap;
  *terms.gap = gap, *terms.bound_penalty = penalty, *terms.variance = variance, *terms.r1 = r1_mean;
  kept[0] = of_real.mean, kept[1] = of_fake.mean, kept[2] = slope, kept[3] = multiplier;
}

void critic_head_backward(const Objective& objective, Values real, Values fake, const double* kept,
                          Terms grads, Values d_real, Values d_fake, Values d_r1) {
  const double real_mean = kept[0], fake_mean = kept[1], penalty_slope = kept[2];
  const auto given = [](const float* grad) { return grad ? double(*grad) : 0; };
  const double d_loss = given(grads.loss), d_gap = given(grads.gap), d_r1_mean = given(grads.r1);
  const double d_penalty = given(grads.bound_penalty), d_variance = given(grads.variance);
  const double d_spread = 2 * (d_variance + d_loss * objective.dv_weight);
  const double d_size = (d_penalty + d_loss * kept[3]) * penalty_slope;
  const auto fill = [&](Values scores, double mean, double d_mean, Values out) {
    for (Index k = 0; k < scores.count; ++k) {
      const auto [f, slope] = bounded(scores.first[k], objective.bound);
      out.first[k] = ((d_mean + d_spread * (f - mean)) / scores.count + d_size * f) * slope;
    }
  };
  fill(real, real_mean, d_gap - d_loss, d_real);
  fill(fake, fake_mean, d_loss - d_gap, d_fake);
  if (!d_r1.count) return;
  std::fill_n(d_r1.first, d_r1.count, (d_r1_mean + d_loss * objective.r1_weight) / d_r1.count);
}

}  // namespace dudley::cpu

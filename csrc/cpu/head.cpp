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

std::pair<Terms, Kept> critic_head(const Objective& objective, Values real, Values fake, Values r1,
                                   double multiplier) {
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
  const double loss =
      multiplier * penalty + objective.dv_weight * variance + objective.r1_weight * r1_mean - gap;
  return {{loss, gap, penalty, variance, r1_mean}, {of_real.mean, of_fake.mean, slope, multiplier}};
}

void critic_head_backward(const Objective& objective, Values real, Values fake, const Kept& kept,
                          const Terms& grads, Values d_real, Values d_fake, Values d_r1) {
  const auto [real_mean, fake_mean, penalty_slope, multiplier] = kept;
  const auto [d_loss, d_gap, d_penalty, d_variance, d_r1_mean] = grads;
  const double d_spread = 2 * (d_variance + d_loss * objective.dv_weight);
  const double d_size = (d_penalty + d_loss * multiplier) * penalty_slope;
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

// The critic's loss head, whose formulas are those of dudley_fast/backends/gpu/kernels/head.py. Scores are few,
// so one thread sums them in double precision, and this is compiled only once.
#pragma once

#include <array>

#include "kernels.h"

namespace dudley::cpu {

enum class Bound { kLinear, kTanh, kSoftplus, kNone };  // in the order of `checks.BOUNDS`

struct Objective {
  Bound bound;
  bool sums_squares;  // the "l2" norm, where "rms" takes their mean
  double gamma, dv_weight, r1_weight;
};

struct Values {
  float* first;
  Index count;
};

// The loss, gap, bound penalty, variance and R1; or their gradients.
using Terms = std::array<double, 5>;
// For the backward pass: both means, d(penalty)/df over f, and the multiplier.
using Kept = std::array<double, 4>;

std::pair<Terms, Kept> critic_head(const Objective&, Values real, Values fake, Values r1,
                                   double multiplier);
void critic_head_backward(const Objective&, Values real, Values fake, const Kept&,
                          const Terms& grads, Values d_real, Values d_fake, Values d_r1);

}  // namespace dudley::cpu

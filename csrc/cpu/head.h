// The critic's loss head, with the formulas of the Triton kernels in head.py. Scores are few, so one
// thread sums them in double precision, and this is compiled only once.
#pragma once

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

// The terms, or their gradients, of which any may be null.
struct Terms {
  float *loss, *gap, *bound_penalty, *variance, *r1;
};

// `kept` gets four numbers for the backward pass: both means, d(penalty)/df over f, and the
// multiplier, which is `*multiplier_at` unless that is null.
void critic_head(const Objective&, Values real, Values fake, Values r1, const double* multiplier_at,
                 double multiplier, Terms, double* kept);
void critic_head_backward(const Objective&, Values real, Values fake, const double* kept,
                          Terms grads, Values d_real, Values d_fake, Values d_r1);

}  // namespace dudley::cpu

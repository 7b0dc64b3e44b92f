// Compiled once for each instruction set, with DUDLEY_LANES and DUDLEY_KERNELS, the table's name.
#include "forward.h"
#include "input_grad.h"
#include "mirrored.h"
#include "thin.h"
#include "vectors.h"
#include "weight_grad.h"
#include "winograd.h"

namespace dudley::cpu {
namespace {

template <class Work>
auto with_rows(const Conv& c, Work work) {
  if (Winograd<2, 2>::suits(c)) return work(Rows<Winograd<2, 2>>{{c}});
  if (Winograd<3, 1>::suits(c)) return work(Rows<Winograd<3, 1>>{{c}});
  if (Winograd<4, 1>::suits(c)) return work(Rows<Winograd<4, 1>>{{c}});
  return work(Rows<Direct>{{c}});
}

Needs needs(const Conv& c) {
  if (Thin::suits(c)) return {"thin", Thin{{c}}.splits, 0, false, {}};
  if (Mirrored::suits(c)) return {"mirrored", 1, 0, false, {}};
  return with_rows(c, [](const auto& rows) {
    return Needs{rows.kTransforms ? "winograd" : "direct", WeightGrad{rows}.splits,
                 Forward{rows}.panel_floats(), rows.shares_deltas(), rows.delta_layout()};
  });
}

void transform_filters(const Conv& c, Filters w, float* panels, int threads) {
  with_rows(c, [&](const auto& rows) { Forward{rows}.transform_filters(w, panels, threads); });
}

void transform_deltas(const Conv& c, const float* dy, float* out, int threads) {
  with_rows(c, [&](const auto& rows) { rows.transform_deltas(dy, out, threads); });
}

template <class Scheme>
Deltas transformed_if_it_repays(const Rows<Scheme>& rows, Deltas dy, int threads) {
  if (dy.transformed || !rows.shares_deltas()) return dy;
  const DeltaLayout layout = rows.delta_layout();
  float* transformed = shared_scratch(1, layout.planes * layout.plane);
  rows.transform_deltas(dy.values, transformed, threads);
  return {transformed, true};
}

void forward(const Conv& c, const float* x, Filters w, const Epilogue& e, float* y, int threads) {
  if (Thin::suits(c)) return Thin{{c}}.forward(x, w, e, y, threads);
  if (Mirrored::suits(c)) return Mirrored{c}.forward(x, w, e, y, threads);
  with_rows(c, [&](const auto& rows) { Forward{rows}(x, w, e, y, threads); });
}

void input_grad(const Conv& c, Deltas dy, Filters w, const Epilogue& e, float* dx, int threads) {
  if (Thin::suits(c)) {
    Thin{{c}}.input_grad(dy.values, w, dx, threads);
    if (e.activates) gate(dx, c.batch * c.height * c.width * c.in_channels, e, dx, threads);
    return;
  }
  if (Mirrored::suits(c)) return Mirrored{c}.input_grad(dy.values, w, e, dx, threads);
  with_rows(c, [&](const auto& rows) {
    InputGrad{rows}(transformed_if_it_repays(rows, dy, threads), w, e, dx, threads);
  });
}

void weight_grad(const Conv& c, const float* x, Deltas dy, Partials out, int threads) {
  if (Thin::suits(c)) return Thin{{c}}.weight_grad(x, dy.values, out, threads);
  if (Mirrored::suits(c)) return Mirrored{c}.weight_grad(x, dy.values, out, threads);
  with_rows(c, [&](const auto& rows) {
    WeightGrad{rows}(x, transformed_if_it_repays(rows, dy, threads), out, threads);
  });
}

}  // namespace

const Kernels DUDLEY_KERNELS = {needs,      transform_filters, transform_deltas, forward,
                                input_grad, weight_grad,       filter_scales,    project,
                                gate,       squared_norms,     tangent_seed};

}  // namespace dudley::cpu

// Compiled once for each instruction set, with DUDLEY_LANES and DUDLEY_KERNELS, the table's name.
#include "faithful.h"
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
  if (Thin::suits(c)) return {"thin", Thin{{c}}.splits, 0};
  if (Mirrored::suits(c)) return {"mirrored", 1, 0};
  return with_rows(c, [](const auto& rows) {
    return Needs{rows.kTransforms ? "winograd" : "direct", WeightGrad{rows}.splits,
                 Forward{rows}.panel_floats()};
  });
}

void transform_filters(const Conv& c, Filters w, float* panels, int threads) {
  with_rows(c, [&](const auto& rows) { Forward{rows}.transform_filters(w, panels, threads); });
}

template <class Scheme>
void forward_by(const Conv& c, const float* x, Filters w, const Epilogue& e, float* y, int threads,
                const Repeats* repeats) {
  const Rows<Scheme> rows{{c}};
  Forward<Scheme>{rows, repeats}(x, w, e, y, threads);
}

template <class Scheme>
void input_grad_by(const Conv& c, const float* dy, Filters w, const Epilogue& e, float* dx,
                   int threads, const Repeats*) {
  const Rows<Scheme> rows{{c}};
  InputGrad<Scheme>{rows}(dy, w, e, dx, threads);
}

void forward(const Conv& c, const float* x, Filters w, const Epilogue& e, float* y, int threads) {
  if (Thin::suits(c)) return Thin{{c}}.forward(x, w, e, y, threads);
  if (Mirrored::suits(c)) return Mirrored{c}.forward(x, w, e, y, threads);
  with_rows(c, [&](const auto& rows) {
    using Scheme = std::decay_t<decltype(rows.scheme)>;
    const Pass chosen = forward_by<Scheme>, direct = forward_by<Direct>;
    if (!rows.kTransforms) return direct(c, x, w, e, y, threads, nullptr);
    Faithful{forward_windows(c), chosen, direct, c, x, w, e, y, threads}.run();
  });
}

void input_grad(const Conv& c, const float* dy, Filters w, const Epilogue& e, float* dx,
                int threads) {
  if (Thin::suits(c)) {
    Thin{{c}}.input_grad(dy, w, dx, threads);
    if (e.activates) gate(dx, c.batch * c.height * c.width * c.in_channels, e, dx, threads);
    return;
  }
  // The mirrored passes pad the deltas, and those zeros give NaN with an infinity.
  if (Mirrored::suits(c) && are_finite(c, w, threads))
    return Mirrored{c}.input_grad(dy, w, e, dx, threads);
  with_rows(c, [&](const auto& rows) {
    using Scheme = std::decay_t<decltype(rows.scheme)>;
    const Pass chosen = input_grad_by<Scheme>, direct = input_grad_by<Direct>;
    if (!rows.kTransforms) return direct(c, dy, w, e, dx, threads, nullptr);
    Faithful{gradient_windows(c), chosen, direct, c, dy, w, e, dx, threads}.run();
  });
}

// Winograd's transforms and the mirrored pass's padding spread an infinity over the taps, as NaN.
void redo_unless_finite(const Conv& c, const float* x, const float* dy, Partials out, Index splits,
                        int threads) {
  if (are_finite(out.weight, splits * weight_size(c), threads)) return;
  const Rows<Direct> rows{{c}};
  WeightGrad direct{rows};
  direct.splits = splits;
  direct(x, dy, out, threads);
}

void weight_grad(const Conv& c, const float* x, const float* dy, Partials out, int threads) {
  if (Thin::suits(c)) return Thin{{c}}.weight_grad(x, dy, out, threads);
  if (Mirrored::suits(c)) {
    Mirrored{c}.weight_grad(x, dy, out, threads);
    return redo_unless_finite(c, x, dy, out, 1, threads);
  }
  with_rows(c, [&](const auto& rows) {
    const WeightGrad pass{rows};
    pass(x, dy, out, threads);
    if (rows.kTransforms) redo_unless_finite(c, x, dy, out, pass.splits, threads);
  });
}

}  // namespace

const Kernels DUDLEY_KERNELS = {needs,         transform_filters, forward, input_grad,
                                weight_grad,   filter_scales,     project, gate,
                                squared_norms, tangent_seed};

}  // namespace dudley::cpu

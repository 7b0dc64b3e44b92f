// Compiled once for each instruction set, with DUDLEY_LANES and DUDLEY_KERNELS, the table's name.
#include "dots.h"
#include "faithful.h"
#include "mirrored.h"
#include "rule.h"
#include "thin.h"
#include "vectors.h"
#include "weight_grad.h"

namespace dudley::cpu {
namespace {

Tiling cheapest_tiling(const Conv& c, Kind kind) {
  const Shape shape{c, kind};
  return {shape, cheapest_tiles(shape)};
}

// Samples that give one pixel each, as a linear layer's do, become the lines of one image.
Conv stacked(Conv c, const float* sample_scale) {
  const bool covers = c.height == c.kernel_h && !c.pad_h && c.out_height * c.out_width == 1;
  if (!covers || sample_scale || input_of(c).planar) return c;
  c.height *= c.batch, c.out_height = c.batch, c.batch = 1;
  c.stride_h = c.kernel_h, c.dilation_h = 1, c.planar_input = c.planar_output = false;
  return c;
}

Needs needs(const Conv& c) {
  if (!is_possible(c)) return {false, nullptr, 0, 0};
  if (Dots::suits(c)) return {wins(c), "dots", Dots{c}.splits, 0};
  if (Thin::suits(c)) return {wins(c), "thin", Thin{{c}}.splits, 0};
  if (Mirrored::suits(c)) return {wins(c), "mirrored", 1, 0};
  const Tiling forward = cheapest_tiling(c, Kind::kForward);
  return {wins(c), forward.direct ? "direct" : "winograd",
          WeightGrad{cheapest_tiling(c, Kind::kWeightGrad)}.splits, kept_panel_floats(forward)};
}

void transform_filters(const Conv& c, Filters w, float* panels, int threads) {
  transform_filters(cheapest_tiling(c, Kind::kForward), w, panels, threads);
}

void forward(const Conv& c, const float* x, Filters w, const Epilogue& e, float* y, int threads) {
  if (Dots::suits(c)) return Dots{c}.forward(x, w, e, y, threads);
  if (Thin::suits(c)) return Thin{{c}}.forward(x, w, e, y, threads);
  if (Mirrored::suits(c)) return Mirrored{c}.forward(x, w, e, y, threads);
  Faithful{{stacked(c, e.sample_scale), Kind::kForward}, x, w, e, y, threads}.run();
}

void input_grad(const Conv& c, const float* dy, Filters w, const Epilogue& e, float* dx,
                int threads) {
  if (Dots::suits(c)) return Dots{c}.input_grad(dy, w, e, dx, threads);
  if (Thin::suits(c)) {
    Thin{{c}}.input_grad(dy, w, dx, threads);
    return finish_in_place(dx, input_of(c), c.batch, e, threads);
  }
  // The mirrored passes pad the deltas, and those zeros give NaN with an infinity.
  if (Mirrored::suits(c) && are_finite(c, w)) return Mirrored{c}.input_grad(dy, w, e, dx, threads);
  const Shape shape{stacked(c, e.sample_scale), Kind::kInputGrad};
  Faithful{shape, dy, {w.v, w.scale, nullptr}, e, dx, threads}.run();
}

void weight_grad(const Conv& c, const float* x, const float* dy, Partials out, int threads) {
  if (Dots::suits(c)) return Dots{c}.weight_grad(x, dy, out, threads);
  if (Thin::suits(c)) return Thin{{c}}.weight_grad(x, dy, out, threads);
  Index splits = 1;
  if (Mirrored::suits(c)) {
    Mirrored{c}.weight_grad(x, dy, out, threads);
    if (are_finite(out.weight, weight_size(c))) return;
  } else {
    const Tiling tiling = cheapest_tiling(stacked(c, out.sample_scale), Kind::kWeightGrad);
    const WeightGrad pass{tiling};
    if (pass(x, dy, out, threads)) return;
    splits = pass.splits;
  }
  // Winograd's transforms and the mirrored pass's padding spread an infinity over the taps, as NaN.
  clear(out.weight, splits * weight_size(c));
  if (out.bias) clear(out.bias, splits * c.out_channels);
  const Tiling tiling({c, Kind::kWeightGrad}, {});
  WeightGrad direct{tiling};
  direct.splits = least(splits, tiling.blocks);
  direct(x, dy, out, threads);
}

}  // namespace

const Kernels DUDLEY_KERNELS = {needs,         transform_filters, forward,     input_grad,
                                weight_grad,   filter_scales,     project,     gate,
                                change_layout, squared_norms,     tangent_seed};

}  // namespace dudley::cpu

// Compiled once for each instruction set, with DUDLEY_LANES and DUDLEY_KERNELS, the table's name.
#include "dots.h"
#include "faithful.h"
#include "mirrored.h"
#include "rule.h"
#include "skinny.h"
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

Index splits_of(const Conv& c) { return useful_splits(cheapest_tiling(c, Kind::kWeightGrad)); }

Needs needs(const Conv& c) {
  if (!is_possible(c)) return {false, nullptr, 0, 0, false};
  if (Dots::suits(c)) return {wins(c), "dots", Dots{c}.splits, 0, false};
  if (Skinny::suits(c)) return {wins(c), "skinny", 1, 0, true};
  if (Thin::suits(c)) return {wins(c), "thin", Thin{{c}}.splits, 0, false};
  if (Mirrored::suits(c)) return {wins(c), "mirrored", 1, 0, false};
  const Tiling forward = cheapest_tiling(c, Kind::kForward);
  return {wins(c), forward.direct ? "direct" : "winograd", splits_of(c), kept_panel_floats(forward),
          true};
}

void transform_filters(const Conv& c, Filters w, float* panels, int threads) {
  transform_filters(cheapest_tiling(c, Kind::kForward), w, panels, threads);
}

void forward(const Conv& c, const float* x, Filters w, const Epilogue& e, float* y, int threads) {
  if (Dots::suits(c)) return Dots{c}.forward(x, w, e, y, threads);
  if (Skinny::suits(c)) return Skinny{c}.forward(x, w, e, y, threads);
  if (Thin::suits(c)) return Thin{{c}}.forward(x, w, e, y, threads);
  if (Mirrored::suits(c)) return Mirrored{c}.forward(x, w, e, y, threads);
  Faithful{{stacked(c, e.sample_scale), Kind::kForward}, x, w, e, y, threads}.run();
}

void input_grad(const Conv& c, const float* dy, Filters w, const Epilogue& e, float* dx,
                int threads) {
  if (Dots::suits(c)) return Dots{c}.input_grad(dy, w, e, dx, threads);
  if (Skinny::suits(c)) return Skinny{c}.input_grad(dy, w, e, dx, threads);
  if (Thin::suits(c)) {
    Thin{{c}}.input_grad(dy, w, dx, threads);
    return finish_in_place(dx, input_of(c), c.batch, e, threads);
  }
  // The mirrored passes pad the deltas, and those zeros give NaN with an infinity.
  if (Mirrored::suits(c) && are_finite(c, w)) return Mirrored{c}.input_grad(dy, w, e, dx, threads);
  const Shape shape{stacked(c, e.sample_scale), Kind::kInputGrad};
  Faithful{shape, dy, {w.v, w.scale, nullptr}, e, dx, threads}.run();
}

void weight_grad(const Conv& c, const Pairs& pairs, Partials out, int threads) {
  const auto [x, dy] = pairs.of[0];
  if (Dots::suits(c)) return Dots{c}.weight_grad(x, dy, out, threads);
  if (Skinny::suits(c)) return Skinny{c}.weight_grad(pairs, out, threads);
  if (Thin::suits(c)) return Thin{{c}}.weight_grad(x, dy, out, threads);
  const Index splits = Mirrored::suits(c) ? 1 : splits_of(c);
  const auto sum = [&](Conv whole, bool directly) {
    whole.batch *= pairs.count;
    const Shape shape{whole, Kind::kWeightGrad};
    const Tiling tiling(shape, directly ? Tiles{} : cheapest_tiles(shape));
    const Index used = least(splits, tiling.blocks), unused = splits - used;
    clear(out.weight + used * weight_size(c), unused * weight_size(c));
    if (out.bias) clear(out.bias + used * c.out_channels, unused * c.out_channels);
    return WeightGrad{tiling, pairs, used}(out, threads);
  };
  if (Mirrored::suits(c)) {
    Mirrored{c}.weight_grad(x, dy, out, threads);
    if (are_finite(out.weight, weight_size(c))) return;
  } else if (sum(stacked(c, out.sample_scale), false)) {
    return;
  }
  // Winograd's transforms and the mirrored pass's padding spread an infinity over the taps, as NaN.
  sum(c, true);
}

}  // namespace

const Kernels DUDLEY_KERNELS = {needs,         transform_filters, forward,     input_grad,
                                weight_grad,   filter_scales,     project,     gate,
                                change_layout, squared_norms,     tangent_seed};

}  // namespace dudley::cpu

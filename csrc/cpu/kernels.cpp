// Compiled once for each instruction set, with DUDLEY_LANES and DUDLEY_KERNELS, the table's name.
#include "passes.h"
#include "winograd.h"

namespace dudley::cpu {
namespace {

template <class Work>
auto with_scheme(const Conv& c, Work work) {
  if (Winograd<2, 2>::suits(c)) return work(Passes<Winograd<2, 2>>{{c}});
  if (Winograd<3, 1>::suits(c)) return work(Passes<Winograd<3, 1>>{{c}});
  if (Winograd<4, 1>::suits(c)) return work(Passes<Winograd<4, 1>>{{c}});
  return work(Passes<Direct>{{c}});
}

void forward(const Conv& c, const float* x, Filters w, const Epilogue& e, float* y, int threads) {
  with_scheme(c, [&](const auto& passes) { passes.forward(x, w, e, y, threads); });
}

void input_grad(const Conv& c, const float* dy, Filters w, const Epilogue& e, float* dx,
                int threads) {
  with_scheme(c, [&](const auto& passes) { passes.input_grad(dy, w, e, dx, threads); });
}

Index splits(const Conv& c) {
  return with_scheme(c, [](const auto& passes) { return passes.splits(); });
}

void weight_grad(const Conv& c, const float* x, const float* dy, float* partials, int threads) {
  with_scheme(c, [&](const auto& passes) { passes.weight_grad(x, dy, partials, threads); });
}

constexpr Index kItemFloats = 1 << 15;  // less is not worth another thread

void project_filter(float* d, Index length, const float* v, float g, float* d_g) {
  Vec squares{}, products{};
  for (Index k = 0; k < length; k += kLanes) {
    const Vec values = load(v + k, length - k);
    squares += values * values;
    products += values * load(d + k, length - k);
  }
  const float square = sum_lanes(squares);
  const float norm = square < __FLT_MIN__ ? 1 : __builtin_sqrtf(square);
  const float along = *d_g = sum_lanes(products) / norm;
  for (Index k = 0; k < length; k += kLanes) {
    const Vec across = load(d + k, length - k) - load(v + k, length - k) * (along / norm);
    store(d + k, across * (g / norm), length - k);
  }
}

void project(float* partials, Index splits, Index filters, Index length, const float* v,
             const float* g, float* d_g, int threads) {
  const Index step = ceil_div(kItemFloats, splits * length), no_scratch[] = {0};
  share(ceil_div(filters, step), threads, no_scratch, [&](Index item, float**) {
    for (Index o = item * step; o < least(filters, (item + 1) * step); ++o) {
      float* d = partials + o * length;
      for (Index split = 1; split < splits; ++split)
        add_to(d, d + split * filters * length, length);
      if (g) project_filter(d, length, v + o * length, g[o], d_g + o);
    }
  });
}

void gate(const float* values, Index count, const Epilogue& e, float* out, int threads) {
  const Index no_scratch[] = {0};
  share(ceil_div(count, kItemFloats), threads, no_scratch, [=](Index item, float**) {
    const Index end = least(count, (item + 1) * kItemFloats);
    for (Index at = item * kItemFloats; at < end; at += kLanes) {
      activate(e, load(values + at, end - at), out, at, end - at);
    }
  });
}

}  // namespace

const Kernels DUDLEY_KERNELS = {forward, input_grad, splits, weight_grad, project, gate};

}  // namespace dudley::cpu

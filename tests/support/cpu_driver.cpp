// Runs one build of csrc/cpu on seeded ragged shapes against plain loops in double precision.
// Every buffer has exactly its size, so that under AddressSanitizer any overrun meets a red zone.
#include <cmath>
#include <cstdio>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "head.h"
#include "kernels.h"

using namespace dudley::cpu;

namespace {

std::mt19937 dice(0);

Index pick(std::vector<Index> options) { return options[dice() % options.size()]; }

std::vector<float> noise(Index count) {
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(dice);
  return values;
}

// Some samples are noise, and others are mostly zeros, one colour, stripes or tiny values.
std::vector<float> images(Index batch, Index pixels, Index channels) {
  auto values = noise(batch * pixels * channels);
  for (Index sample = 0; sample < batch; ++sample) {
    float* image = values.data() + sample * pixels * channels;
    const Index kind = dice() % 6, period = channels * (kind == 2 ? 5 : 1);
    for (Index k = std::max(period, pixels / 3 * channels); k < pixels * channels; ++k) {
      if (kind < 3) image[k] = kind ? image[k - period] : 0;
      if (kind == 3) image[k] *= 1e-7f;
    }
  }
  return values;
}

Conv random_conv(int trial) {
  Conv c{};
  const bool winograd = trial % 4 == 1, thin = trial % 4 == 2, mirrored = trial % 4 == 3;
  const std::vector<Index> widths =
      winograd ? std::vector<Index>{16, 17, 24, 35, 50} : std::vector<Index>{1, 3, 8, 13, 16, 37};
  c.batch = pick({1, 2, 3}), c.groups = pick({1, 1, 2});
  c.in_channels = c.groups * pick(widths), c.out_channels = c.groups * pick(widths);
  c.kernel_h = pick({1, 2, 3, 5}), c.kernel_w = pick({1, 3, 4, 9});
  c.stride_h = pick({1, 2, 3}), c.stride_w = pick({1, 2});
  c.dilation_h = pick({1, 2}), c.dilation_w = pick({1, 1, 2});
  c.pad_h = pick({0, 1, 2}), c.pad_w = pick({0, 1, 2});
  c.out_height = pick({1, 2, 5}), c.out_width = pick({1, 4, 7, 90});
  if (winograd) {
    const bool on_sound = trial % 3 == 0;
    c.kernel_h = c.kernel_w = pick({3, 4, 5}), c.stride_h = c.stride_w = pick({1, 2});
    c.out_height = pick({4, 7, 12}), c.out_width = pick({7, 8, 11});
    if (on_sound) {
      c.kernel_h = c.stride_h = c.out_height = 1, c.pad_h = 0;
      c.kernel_w = pick({3, 7, 11, 20}), c.out_width = pick({50, 900});
    }
    c.dilation_h = c.dilation_w = c.stride_w == 1 ? pick({1, 1, 3}) : 1;
    if (on_sound && dice() % 3 == 0) {
      std::swap(c.kernel_h, c.kernel_w), std::swap(c.stride_h, c.stride_w),
          std::swap(c.pad_h, c.pad_w);
      c.out_height = 70, c.out_width = 3;
    }
    if (trial % 5 == 0 && !on_sound)
      c.batch = 20, c.groups = 1, c.in_channels = 35, c.out_channels = 17;
  } else if (thin || mirrored) {
    c.groups = c.dilation_h = c.dilation_w = 1;
    c.in_channels = pick({1, 3, 4}), c.out_channels = pick({8, 13, 32, 37});
    c.out_height = pick({1, 9, 37}), c.out_width = pick({9, 67, 130});
    c.stride_h = std::min(c.stride_h, c.kernel_h), c.stride_w = std::min(c.stride_w, c.kernel_w);
    if (trial % 5 == 0)
      c.kernel_h = c.kernel_w = c.stride_h = c.stride_w = 1, c.pad_h = c.pad_w = 0;
    if (mirrored) std::swap(c.in_channels, c.out_channels), c.stride_h = c.stride_w = 1;
  } else if (trial % 16 == 8) {
    c.groups = c.stride_h = c.stride_w = c.dilation_h = c.dilation_w = c.out_height = c.out_width =
        1;
    c.pad_h = c.pad_w = 0, c.out_channels = pick({1, 3, 16});
    if (trial % 32 == 8) c.in_channels = pick({65, 96}), c.out_channels = pick({9, 130});
  } else if (trial % 16 == 4) {
    c.in_channels = c.out_channels = pick({16, 32, 48});
    c.groups = c.in_channels / pick({1, 2, 4, 8});
  } else if (trial % 16 == 12) {
    c.groups = 1, c.in_channels = pick({16, 21, 80}), c.out_channels = pick({1, 2, 3});
  } else if (trial % 16 == 0) {
    c.kernel_h = c.kernel_w = c.stride_h = c.stride_w = 1, c.pad_h = c.pad_w = 0;
  }
  auto side = [](Index& out, Index kernel, Index stride, Index dilation, Index pad) {
    const Index reach = dilation * (kernel - 1) + 1 - 2 * pad;
    const Index size = std::max<Index>(1, (out - 1) * stride + reach) + dice() % stride;
    out = (size - reach) / stride + 1;
    return size;
  };
  c.height = side(c.out_height, c.kernel_h, c.stride_h, c.dilation_h, c.pad_h);
  c.width = side(c.out_width, c.kernel_w, c.stride_w, c.dilation_w, c.pad_w);
  return c;
}

// Calls visit(index in x, index in v, index in y) for every product of the conv.
template <class Visit>
void each_product(const Conv& c, Visit visit) {
  const Index inputs = c.in_channels / c.groups, taps = c.kernel_h * c.kernel_w;
  for (Index pixel = 0; pixel < c.batch * c.out_height * c.out_width; ++pixel) {
    for (Index tap = 0; tap < taps; ++tap) {
      const Index y = pixel / c.out_width % c.out_height * c.stride_h - c.pad_h +
                      tap / c.kernel_w * c.dilation_h;
      const Index x = pixel % c.out_width * c.stride_w - c.pad_w + tap % c.kernel_w * c.dilation_w;
      if (y < 0 || y >= c.height || x < 0 || x >= c.width) continue;
      const Index at = ((pixel / c.out_width / c.out_height * c.height + y) * c.width + x);
      for (Index o = 0; o < c.out_channels; ++o) {
        const Index first = at * c.in_channels + o / (c.out_channels / c.groups) * inputs;
        for (Index k = 0; k < inputs; ++k) {
          visit(first + k, (o * inputs + k) * taps + tap, pixel * c.out_channels + o);
        }
      }
    }
  }
}

bool agrees(const std::vector<float>& values, const std::vector<double>& truths) {
  double error = 0, size = 0;
  for (std::size_t k = 0; k < truths.size(); ++k) {
    error += std::pow(values[k] - truths[k], 2), size += truths[k] * truths[k];
  }
  return error <= 1e-10 * size;
}

template <class T>
void make_planar(Index batch, Index channels, std::vector<T>& images) {
  const std::vector<T> given = images;
  const Index size = images.size() / batch, pixels = size / channels;
  for (std::size_t k = 0; k < images.size(); ++k) {
    images[k / size * size + k % channels * pixels + k % size / channels] = given[k];
  }
}

std::set<std::string> seen;

bool check(const Kernels& kernels, Conv c) {
  const Index length = c.in_channels / c.groups * c.kernel_h * c.kernel_w, filters = c.out_channels;
  auto x = images(c.batch, c.height * c.width, c.in_channels), v = noise(filters * length);
  auto dy = images(c.batch, c.out_height * c.out_width, filters);
  const auto scale = noise(filters), bias = noise(filters), of_samples = noise(c.batch);
  std::vector<double> true_y(dy.size()), true_dx(x.size()), true_dw(v.size()), true_db(filters);
  each_product(c, [&](Index i, Index w, Index o) {
    const double weight = double{v[w]} * scale[w / length];
    true_y[o] += weight * x[i], true_dx[i] += weight * dy[o], true_dw[w] += double{x[i]} * dy[o];
  });
  std::vector<std::uint8_t> kept(dy.size()), mask(x.size());
  for (std::size_t k = 0; k < dy.size(); ++k) {
    true_db[k % filters] += dy[k] * of_samples[k * c.batch / dy.size()];
    true_y[k] += bias[k % filters], true_y[k] *= true_y[k] > 0 ? 1 : 0.5;
  }
  for (std::size_t k = 0; k < x.size(); ++k) true_dx[k] *= (mask[k] = dice() % 2) ? 1 : 0.5;

  const Needs needs = kernels.needs(c);
  seen.insert(needs.method);
  if ((c.planar_input = dice() % 2)) {
    seen.insert("planar");
    std::vector<float> turned(x.size());
    kernels.change_layout(x.data(), c.batch, c.in_channels, c.height * c.width, true, turned.data(),
                          2);
    x = turned;
    make_planar(c.batch, c.in_channels, mask), make_planar(c.batch, c.in_channels, true_dx);
  }
  if ((c.planar_output = dice() % 2)) {
    make_planar(c.batch, filters, dy), make_planar(c.batch, filters, true_y);
  }
  Filters w{v.data(), scale.data(), nullptr};
  std::vector<float> panels(needs.panel_floats);
  if (needs.panel_floats && dice() % 2) {
    seen.insert("shared filters");
    kernels.transform_filters(c, w, panels.data(), 2);
    w.panels = panels.data();
  }

  const Index splits = needs.splits;
  std::vector<float> y(dy.size(), NAN), dx(x.size(), NAN), dw(splits * v.size(), NAN);
  std::vector<float> db(splits * filters, NAN), d_bias(filters), d_v(v.size()), d_g(filters);
  const Epilogue gating{nullptr, nullptr, true, 0.5f, mask.data(), nullptr, nullptr};
  kernels.forward(c, x.data(), w, {bias.data(), nullptr, true, 0.5f, nullptr, nullptr, kept.data()},
                  y.data(), 2);
  kernels.input_grad(c, dy.data(), w, gating, dx.data(), 2);
  kernels.weight_grad(c, {{{x.data(), dy.data()}}, 1, 1}, {dw.data(), db.data(), of_samples.data()}, 2);
  kernels.project({nullptr, nullptr, 1, filters, length}, dw.data(), splits, d_v.data(), nullptr, 2);
  kernels.project({nullptr, nullptr, 1, filters, 1}, db.data(), splits, d_bias.data(), nullptr, 2);
  bool right = agrees(y, true_y) && agrees(dx, true_dx) && agrees(d_v, true_dw);
  right &= agrees(d_bias, true_db);
  for (std::size_t k = 0; k < y.size(); ++k) right &= kept[k] == (y[k] > 0);

  kernels.gate(x.data(), x.size(), gating, dx.data(), 2);
  for (std::size_t k = 0; k < x.size(); ++k) right &= dx[k] == x[k] * (mask[k] ? 1 : 0.5f);

  // These are here for the sanitizers alone. The Python tests hold their values.
  x[dice() % x.size()] = dy[dice() % dy.size()] = INFINITY;
  if (dice() % 4 == 0) v[0] = NAN;
  kernels.forward(c, x.data(), w, {}, y.data(), 2);
  kernels.input_grad(c, dy.data(), w, gating, dx.data(), 2);
  const Pair pair{x.data(), dy.data()};
  const Index count = needs.joins_pairs ? 2 + dice() % 2 : 1;
  kernels.weight_grad(c, {{pair, pair, pair}, count, count - (count > 1)}, {dw.data(), db.data(), nullptr}, 2);
  const WeightNorm norm{v.data(), scale.data(), 1, filters, length};
  kernels.project(norm, dw.data(), splits, dw.data(), d_g.data(), 2);
  kernels.filter_scales(norm, d_g.data(), 2);
  kernels.squared_norms(v.data(), filters, length, d_g.data(), 2);
  kernels.tangent_seed(v.data(), v.data(), bias.data(), bias.data(), filters, length, d_v.data(),
                       2);
  const Objective objective{Bound(dice() % 4), false, 0.5, 1, 1};
  const Values real{d_g.data(), filters}, fake{d_bias.data(), filters};
  float five[5];
  double memo[4];
  const Terms terms{five, five + 1, five + 2, five + 3, five + 4};
  critic_head(objective, real, fake, {}, nullptr, 1, terms, memo);
  critic_head_backward(objective, real, fake, memo, terms, real, fake, {});
  return right;
}

}  // namespace

int main() {
  for (int trial = 0; trial < 120; ++trial) {
    if (!check(DUDLEY_KERNELS, random_conv(trial)))
      return std::printf("wrong in trial %d\n", trial);
  }
  for (const std::string& route : seen) std::printf("%s, ", route.c_str());
  std::puts("all right");
}

// Runs one build of csrc/cpu on seeded ragged shapes against plain loops in double precision.
// Every buffer has exactly its size, so that under AddressSanitizer any overrun meets a red zone.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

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

Conv random_conv(int trial) {
  Conv c{};
  const bool winograd = trial % 2;
  const std::vector<Index> widths =
      winograd ? std::vector<Index>{16, 17, 24, 35} : std::vector<Index>{1, 3, 8, 13, 16, 37};
  c.batch = pick({1, 2, 3}), c.groups = pick({1, 1, 2});
  c.in_channels = c.groups * pick(widths), c.out_channels = c.groups * pick(widths);
  c.kernel_h = pick({1, 2, 3, 5}), c.kernel_w = pick({1, 3, 4, 9});
  c.stride_h = pick({1, 2, 3}), c.stride_w = pick({1, 2});
  c.dilation_h = pick({1, 2}), c.dilation_w = pick({1, 1, 2});
  c.pad_h = pick({0, 1, 2}), c.pad_w = pick({0, 1, 2});
  c.out_height = pick({1, 2, 5}), c.out_width = pick({1, 4, 7, 90});
  if (winograd) {
    c.kernel_h = c.kernel_w = trial % 3 ? 4 : 3, c.stride_h = c.stride_w = trial % 3 == 1 ? 2 : 1;
    c.dilation_h = c.dilation_w = 1, c.out_height = pick({4, 7, 8}), c.out_width = pick({7, 8, 11});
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

bool check(const Kernels& kernels, const Conv& c) {
  const Index length = c.in_channels / c.groups * c.kernel_h * c.kernel_w, filters = c.out_channels;
  const auto x = noise(c.batch * c.height * c.width * c.in_channels), v = noise(filters * length);
  const auto dy = noise(c.batch * c.out_height * c.out_width * filters);
  const auto scale = noise(filters), bias = noise(filters);
  std::vector<double> true_y(dy.size()), true_dx(x.size()), true_dw(v.size());
  each_product(c, [&](Index i, Index w, Index o) {
    const double weight = double{v[w]} * scale[w / length];
    true_y[o] += weight * x[i], true_dx[i] += weight * dy[o], true_dw[w] += double{x[i]} * dy[o];
  });
  std::vector<std::uint8_t> kept(dy.size()), mask(x.size());
  for (std::size_t k = 0; k < dy.size(); ++k) {
    true_y[k] += bias[k % filters], true_y[k] *= true_y[k] > 0 ? 1 : 0.5;
  }
  for (std::size_t k = 0; k < x.size(); ++k) true_dx[k] *= (mask[k] = dice() % 2) ? 1 : 0.5;

  const Index splits = kernels.splits(c);
  std::vector<float> y(dy.size(), NAN), dx(x.size(), NAN), dw(splits * v.size(), NAN), d_g(filters);
  const Filters w{v.data(), scale.data()};
  const Epilogue gating{nullptr, nullptr, true, 0.5f, mask.data(), nullptr, nullptr};
  kernels.forward(c, x.data(), w, {bias.data(), nullptr, true, 0.5f, nullptr, nullptr, kept.data()},
                  y.data(), 2);
  kernels.input_grad(c, dy.data(), w, gating, dx.data(), 2);
  kernels.weight_grad(c, x.data(), dy.data(), dw.data(), 2);
  kernels.project(dw.data(), splits, filters, length, nullptr, nullptr, nullptr, 2);
  bool right = agrees(y, true_y) && agrees(dx, true_dx) && agrees(dw, true_dw);
  for (std::size_t k = 0; k < y.size(); ++k) right &= kept[k] == (y[k] > 0);

  kernels.project(dw.data(), 1, filters, length, v.data(), scale.data(), d_g.data(), 2);
  kernels.gate(x.data(), x.size(), gating, dx.data(), 2);
  for (std::size_t k = 0; k < x.size(); ++k) right &= dx[k] == x[k] * (mask[k] ? 1 : 0.5f);
  return right;
}

}  // namespace

int main() {
  for (int trial = 0; trial < 60; ++trial) {
    if (!check(DUDLEY_KERNELS, random_conv(trial)))
      return std::printf("wrong in trial %d\n", trial);
  }
  std::puts("all right");
}

// Runs the normalisation kernels on ragged shapes, in buffers that fit exactly, for the sanitizers.
// Prints how many shapes gave only finite results.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

#include "norms.h"

using namespace dudley::cpu;
using Floats = std::vector<float>;

bool all_finite(const Norm& n, int threads) {
  const Index size = n.sets * n.rows * n.channels;
  Floats x(size), ones(n.channels, 1), mean(ones), variance(ones);
  for (Index k = 0; k < size; ++k) x[k] = k * 7 % 11;
  Floats y(size, NAN), dx(y), d_dy(y), d_x(y), kept(n.sets * kStatistics * n.channels, NAN);
  Floats d_weight(n.channels, NAN), d_bias(d_weight);
  const NormKernels& kernels = portable_norms;
  const NormVectors vectors{ones.data(), nullptr, mean.data(), variance.data(), nullptr, 0.1, 0.1};
  kernels.normalise(n, x.data(), vectors, kept.data(), y.data(), threads);
  kernels.backward(n, x.data(), kept.data(), y.data(), dx.data(), nullptr, nullptr, threads);
  kernels.tangent(n, x.data(), kept.data(), y.data(), dx.data(), d_dy.data(), d_x.data(),
                  d_weight.data(), d_bias.data(), threads);
  for (const Floats* each : {&y, &dx, &d_dy, &d_x, &d_weight, &d_bias, &variance}) {
    if (!std::all_of(each->begin(), each->end(), [](float v) { return std::isfinite(v); })) {
      return false;
    }
  }
  return true;
}

int main() {
  int count = 0;
  for (const Index channels : {1, 3, 8, 35}) {
    for (const Index rows : {2, 9, 64, 258, 1001}) {
      count += all_finite({1, rows, channels, 1, false, 0}, 2);
      count += all_finite({1, rows, channels, 1, true, 1}, 1);
      count += all_finite({3, rows, channels, channels, false, 0.2f}, 2);
    }
  }
  std::printf("%d\n", count);
}

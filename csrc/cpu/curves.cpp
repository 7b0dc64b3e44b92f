// ELU and tanh, which both come from exp(x) - 1 of an x that is not positive.
#include "channelwise.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

// With x = n ln 2 + r, it is 2^n (exp(r) - 1) + (2^n - 1).
DUDLEY_INLINE Vec exp_minus_one(Vec x) {
  constexpr float kLowest = -20;         // where the result has long been -1
  constexpr float kRounder = 0x1.8p23f;  // a sum with it has n in its last bits
  constexpr float kLn2 = 0.693359375f, kRestOfLn2 = -2.12194440e-4f, kLog2E = 1.44269504f;
  constexpr float kFactorials[] = {720, 120, 24, 6, 2};
  x = x < kLowest ? Vec{} + kLowest : x;
  const Vec rounded = x * kLog2E + kRounder, n = rounded - kRounder;
  const Vec r = x - n * kLn2 - n * kRestOfLn2, power = Vec((Bits(rounded) + 127) << 23);
  Vec series = Vec{} + 1.f / 5040;
  DUDLEY_UNROLL for (const float factorial : kFactorials) series = series * r + 1 / factorial;
  return power * (series * r * r + r) + (power - 1);
}

template <class Curve>
void apply(const float* x, Index count, float* y, int threads, Curve curve) {
  share(ceil_div(count, kItemFloats), threads, [=](Index item) {
    const Span some = part(item, kItemFloats, count);
    each_vector(
        some.count, DUDLEY_LAMBDA(Index k, Index lanes) {
          store(y + some.first + k, curve(load(x + some.first + k, lanes)), lanes);
        });
  });
}

}  // namespace

template <int kWidth>
void elu(const float* x, Index count, float alpha, float* y, int threads) {
  apply(x, count, y, threads,
        [=](Vec each) { return each > 0 ? each : alpha * exp_minus_one(-magnitude(each)); });
}

template <int kWidth>
void tanh(const float* x, Index count, float* y, int threads) {
  apply(x, count, y, threads, [](Vec each) {
    const Vec fall = exp_minus_one(-2 * magnitude(each));
    return Vec(Bits(magnitude(fall) / (fall + 2)) | (Bits(each) & 0x80000000));
  });
}

template void elu<kLanes>(const float*, Index, float, float*, int);
template void tanh<kLanes>(const float*, Index, float*, int);

}  // namespace dudley::cpu

// Runs the kernels of channelwise.h on drawn shapes, in buffers of exactly their size, for the
// sanitizers.
#include <cstdio>
#include <random>
#include <vector>

#include "channelwise.h"

using namespace dudley::cpu;
using Floats = std::vector<float>;

int main() {
  std::mt19937 dice(0);
  const auto from = [&](Index low, Index high) { return low + Index(dice() % (high - low + 1)); };
  const auto flag = [&] { return dice() % 2 == 0; };
  const auto axis = [&] {
    return ResampledAxis{from(1, 40), from(1, 40), from(1, 7), from(1, 3), from(1, 3), from(-9, 9)};
  };
  int rounds = 0;
  for (; rounds < 150; ++rounds) {
    const Index batch = from(1, 3), channels = flag() ? 16 : from(1, 20), planes = batch * channels;
    const Resampling r{batch, channels, axis(), axis(), flag(), flag(), flag(), flag()};
    const Index pixels = r.rows.inputs * r.columns.inputs, length = r.rows.taps * r.columns.taps;
    Floats x(planes * pixels), y(planes * r.rows.outputs * r.columns.outputs), f(channels * length);
    resample<DUDLEY_LANES>(r, x.data(), {f.data(), length, r.columns.taps, 1}, y.data(), 2);

    const Modulation m{batch, pixels, channels, from(1, 3), true, 0.2, 2};
    Floats z(x.size()), scale(planes), noise(batch * pixels), bias(channels);
    Floats d_scale(planes * m.bands), d_bias(planes * m.bands);
    std::vector<std::uint8_t> mask(x.size());
    modulate<DUDLEY_LANES>(m, x.data(), {scale.data(), noise.data(), bias.data()}, z.data(),
                           mask.data(), 2);
    modulate_backward<DUDLEY_LANES>(m, z.data(), mask.data(), x.data(), scale.data(), z.data(),
                                    {d_scale.data(), noise.data(), d_bias.data()}, 2);

    const Demodulation d{batch, from(1, 40), channels, from(1, 20)};
    Floats weight(d.filters * channels * d.taps), energy(d.filters * channels);
    Floats factors(batch * d.filters);
    demodulate<DUDLEY_LANES>(d, weight.data(), scale.data(), 1, energy.data(), factors.data(), 2);
    demodulate_backward<DUDLEY_LANES>(d, factors.data(), factors.data(), energy.data(),
                                      weight.data(), scale.data(), weight.data(), scale.data(), 2);

    elu<DUDLEY_LANES>(x.data(), x.size(), 1, z.data(), 2);
    tanh<DUDLEY_LANES>(x.data(), x.size(), z.data(), 2);

    const Framing clips{batch,      channels,   from(1, 20), from(1, 4), from(1, 3),
                        from(0, 3), from(1, 2), from(1, 6),  from(1, 6)};
    Floats frames(planes * clips.inputs * clips.pixels),
        windows(planes * clips.outputs * clips.taps * clips.pixels);
    gather_frames<DUDLEY_LANES>(clips, frames.data(), windows.data(), 2);
    overlap_frames<DUDLEY_LANES>(clips, windows.data(), frames.data(), 2);
  }
  std::printf("%d\n", rounds);
}

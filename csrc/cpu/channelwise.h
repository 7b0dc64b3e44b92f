// The kernels that stand between the convs. Each exists once for each number of lanes.
#pragma once

#include "kernels.h"

namespace dudley::cpu {

// y[o] is the sum over k of filter[k] * u[o * down + k - pad]. u[i * up] = x[i], and u is else 0.
struct ResampledAxis {
  Index inputs, outputs, taps, up, down, pad;
};

struct Resampling {
  Index batch, channels;
  ResampledAxis rows, columns;
  bool replicates;  // x goes on past its ends with its first and last values
  bool flipped;     // the filter is read backwards
  bool planar_x, planar_y;
};

struct Taps {
  const float* values;
  Index channel_step, row_step, column_step;
};

template <int kWidth>
void resample(const Resampling&, const float* x, Taps, float* y, int threads);

// y = gain * leaky_relu(x * scale + noise + bias), on channels-last images.
struct Modulation {
  Index batch, pixels, channels;
  Index bands;  // of each sample's pixels, which have a partial sum each
  bool activates;
  float slope, gain;
};

// The small operands, or their gradients, of which any may be null.
struct Modulators {
  float* scale;  // [sample][channel]; its gradient is [sample][band][channel]
  float* noise;  // [sample][pixel]
  float* bias;   // [channel]; its gradient is [sample][band][channel]
};

template <int kWidth>
void modulate(const Modulation&, const float* x, Modulators, float* y, std::uint8_t* mask,
              int threads);

// `x` is read only for the scale's gradient, and `scale` only for `dx`, which may be null.
template <int kWidth>
void modulate_backward(const Modulation&, const float* dy, const std::uint8_t* mask, const float* x,
                       const float* scale, float* dx, Modulators grads, int threads);

// energy[filter][channel] is the sum of that kernel's squares, and
// factors[sample][filter] = rsqrt(eps + the channels' sum of scale[sample][channel]^2 * energy).
struct Demodulation {
  Index samples, filters, channels, taps;
};

template <int kWidth>
void demodulate(const Demodulation&, const float* weight, const float* scale, float eps,
                float* energy, float* factors, int threads);

// Either gradient may be null. `weight` is read only for its own.
template <int kWidth>
void demodulate_backward(const Demodulation&, const float* dy, const float* factors,
                         const float* energy, const float* weight, const float* scale,
                         float* d_weight, float* d_scale, int threads);

template <int kWidth>
void elu(const float* x, Index count, float alpha, float* y, int threads);

template <int kWidth>
void tanh(const float* x, Index count, float* y, int threads);

// The clips are [sample][channel][input frame][pixel], and the windows
// [sample][output frame][channel][tap][pixel].
struct Framing {
  Index batch, channels, pixels, taps, stride, padding, dilation, inputs, outputs;
};

template <int kWidth>
void gather_frames(const Framing&, const float* clips, float* windows, int threads);

// Its adjoint.
template <int kWidth>
void overlap_frames(const Framing&, const float* windows, float* clips, int threads);

}  // namespace dudley::cpu

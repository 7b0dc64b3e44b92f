// Padding, upsampling by zeros, a small filter and downsampling, in one pass that skips the zeros.
#include "channelwise.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

constexpr int kAbreast = 4, kTapsAtOnce = 4;
constexpr Index kBandFloats = 1 << 14;  // of a band's inputs or outputs, which so stay in L2

// The taps of one output that meet inputs: `count` of each, with the taps `up` apart.
struct Reach {
  Index tap, input, count;
};

DUDLEY_INLINE Reach whole_reach(const ResampledAxis& axis, Index output) {
  const Index start = output * axis.down - axis.pad;
  if (axis.up == 1) return {0, start, axis.taps};
  const Index input = start > 0 ? ceil_div(start, axis.up) : start / axis.up;
  const Index tap = input * axis.up - start;
  return {tap, input, ceil_div(axis.taps - tap, axis.up)};
}

DUDLEY_INLINE Index clamped(Index input, Index size) { return most(0, least(input, size - 1)); }

DUDLEY_INLINE Reach reach_inside(const ResampledAxis& axis, Index output) {
  const Reach reach = whole_reach(axis, output);
  const Index skipped = most(0, -reach.input), end = least(reach.count, axis.inputs - reach.input);
  if (end <= skipped) return {};
  return {reach.tap + skipped * axis.up, reach.input + skipped, end - skipped};
}

// Some rows of a channels-last image, whose pixels are `width` floats: whole vectors.
template <class Float>
struct Strip {
  Float* values;
  Index first_row;
};

// One row's outputs of one phase, which meet the same taps, `down` inputs further on each.
struct Sweep {
  const float* x;       // the first row that is met
  const float* filter;  // the first tap that is met
  float* y;
  Index width, outputs, output_step, row_step, column_step;  // the last two in the filter
  Index rows, first_move, last_move;  // before and after these, the row is a repeated edge
  Index left, columns, down;
  bool replicates, adds;
};

// Takes kTaps columns of the filter, and kCount outputs at a time, which share their loads.
template <int kTaps, int kDown, int kCount>
__attribute__((noinline)) void sweep(const Sweep s) {
  constexpr int kSpan = (kCount - 1) * kDown + kTaps;
  for (Index output = 0; output < s.outputs; output += kCount) {
    Index offsets[kSpan];
    Ints kept[kSpan];
    DUDLEY_UNROLL for (int k = 0; k < kSpan; ++k) {
      const Index column = s.left + output * s.down + k, nearest = clamped(column, s.columns);
      offsets[k] = nearest * s.width, kept[k] = Ints{} - (s.replicates || column == nearest);
    }
    const Index count = s.outputs - output;
    for (Index channel = 0; channel < s.width; channel += kLanes) {
      float* y = s.y + output * s.output_step + channel;
      Vec sums[kCount];
      DUDLEY_UNROLL for (int k = 0; k < kCount; ++k) {
        sums[k] = s.adds && k < count ? load(y + k * s.output_step) : Vec{};
      }
      const float *line = s.x + channel, *filter = s.filter + channel;
      for (Index a = 0; a < s.rows; ++a, filter += s.row_step) {
        if (a > s.first_move && a <= s.last_move) line = opaque(line + s.columns * s.width);
        Vec weights[kTaps];
        DUDLEY_UNROLL for (int b = 0; b < kTaps; ++b) weights[b] = load(filter + b * s.column_step);
        DUDLEY_UNROLL for (int at = 0; at < kSpan; ++at) {
          const Vec value = Vec(Ints(load(line + offsets[at])) & kept[at]);
          DUDLEY_UNROLL for (int k = 0; k < kCount; ++k) {
            if (const int b = at - k * kDown; b >= 0 && b < kTaps) sums[k] += weights[b] * value;
          }
        }
      }
      DUDLEY_UNROLL for (int k = 0; k < kCount; ++k) {
        if (k < count) store(y + k * s.output_step, sums[k]);
      }
    }
  }
}

template <int kTaps = kTapsAtOnce>
void sweep_with(Index taps, const Sweep& s) {
  if constexpr (kTaps > 1) {
    if (taps < kTaps) return sweep_with<kTaps - 1>(taps, s);
  }
  if (s.down == 1) return sweep<kTaps, 1, kAbreast>(s);
  s.down == 2 ? sweep<kTaps, 2, kAbreast>(s) : sweep<kTaps, 0, 1>(s);
}

// `filter` is [tap][width].
void resample_band(const Resampling& r, const float* filter, Index width, Strip<const float> x,
                   Strip<float> y, Span band) {
  const ResampledAxis &rows = r.rows, &columns = r.columns;
  Sweep s{};
  s.width = width, s.columns = columns.inputs, s.down = columns.down, s.replicates = r.replicates;
  s.output_step = s.column_step = columns.up * width, s.row_step = rows.up * columns.taps * width;
  for (Index row = band.first; row < band.end(); ++row) {
    const Reach down = r.replicates ? whole_reach(rows, row) : reach_inside(rows, row);
    const Index top = down.count > 0 ? clamped(down.input, rows.inputs) : x.first_row;
    s.x = x.values + (top - x.first_row) * columns.inputs * width;
    s.first_move = top - down.input, s.last_move = rows.inputs - 1 - down.input;
    for (Index phase = 0; phase < least(columns.up, columns.outputs); ++phase) {
      const Reach across = whole_reach(columns, phase);
      s.y = y.values + ((row - y.first_row) * columns.outputs + phase) * width;
      s.outputs = ceil_div(columns.outputs - phase, columns.up);
      s.rows = across.count > 0 ? down.count : 0;
      for (Index b = 0; b < most(across.count, 1); b += kTapsAtOnce) {
        s.filter = filter + (down.tap * columns.taps + across.tap + b * columns.up) * width;
        s.left = across.input + b, s.adds = b > 0;
        sweep_with(across.count - b, s);
      }
    }
  }
}

// Lane k gets the filter of channel `first + k`, which wraps around into the next sample.
void pack_filter(const Resampling& r, Taps taps, Index first, Index width, float* packed) {
  const Index height = r.rows.taps, length = r.columns.taps;
  for (Index lane = 0; lane < width; ++lane) {
    const float* own = taps.values + (first + lane) % r.channels * taps.channel_step;
    for (Index a = 0; a < height; ++a) {
      for (Index b = 0; b < length; ++b) {
        const Index tap = r.flipped ? (height - a) * length - 1 - b : a * length + b;
        packed[tap * width + lane] = own[a * taps.row_step + b * taps.column_step];
      }
    }
  }
}

// Moves some pixels of some planes between images and a buffer that has a plane in each lane.
template <bool kToLanes, class Float>
void exchange(Float* images, bool planar, Index channels, Index area, Span planes, Span pixels,
              float* lanes) {
  Index done = 0;
  for (; planar && done + kLanes <= pixels.count; done += kLanes) {
    Float* corner = images + planes.first * area + pixels.first + done;
    Vec block[kLanes];
    DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k) {
      if constexpr (kToLanes) block[k] = load(corner + least(k, planes.count - 1) * area);
      if constexpr (!kToLanes) block[k] = load(lanes + (done + k) * kLanes);
    }
    transpose(block);
    DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k) {
      if constexpr (kToLanes) {
        store(lanes + (done + k) * kLanes, block[k]);
      } else if (k < planes.count) {
        store(corner + k * area, block[k]);
      }
    }
  }
  // Channels-last, the planes of one sample lie side by side.
  for (Index lane = 0, run; lane < planes.count; lane += run) {
    const Index plane = planes.first + lane, channel = plane % channels;
    const Index step = planar ? 1 : channels;
    run = planar ? 1 : least(planes.count - lane, channels - channel);
    Float* first = images + (planar ? plane * area : (plane - channel) * area + channel);
    const auto move = DUDLEY_LAMBDA(Index offset, Index floats) {
      for (Index pixel = done; pixel < pixels.count; ++pixel) {
        Float* there = first + (pixels.first + pixel) * step + offset;
        float* here = lanes + pixel * kLanes + lane + offset;
        if constexpr (kToLanes) __builtin_memcpy(here, there, floats * sizeof(float));
        if constexpr (!kToLanes) __builtin_memcpy(there, here, floats * sizeof(float));
      }
    };
    if (run == kLanes) move(0, kLanes);
    for (Index k = 0; run < kLanes && k < run; ++k) move(k, 1);
  }
}

// The rows of a band, for pixels of `width` floats.
Index band_height(const Resampling& r, Index width) {
  const Index read = r.columns.inputs * r.rows.down / r.rows.up;
  const Index fitting = kBandFloats / (most(read, r.columns.outputs) * width);
  return least(r.rows.outputs, most(fitting, 2 * r.rows.taps));
}

void directly(const Resampling& r, const float* x, Taps taps, float* y, int threads) {
  const Index width = r.channels, height = band_height(r, width);
  const Index bands = ceil_div(r.rows.outputs, height);
  float* filter = shared_scratch(Shared::kFilters, r.rows.taps * r.columns.taps * width);
  pack_filter(r, taps, 0, width, filter);
  share(r.batch * bands, threads, [&](Index item) {
    const Index sample = item / bands;
    resample_band(r, filter, width, {x + sample * r.rows.inputs * r.columns.inputs * width, 0},
                  {y + sample * r.rows.outputs * r.columns.outputs * width, 0},
                  part(item % bands, height, r.rows.outputs));
  });
}

// For planar images and odd numbers of channels. The lanes take the planes of several samples.
void through_buffers(const Resampling& r, const float* x, Taps taps, float* y, int threads) {
  const ResampledAxis &rows = r.rows, &columns = r.columns;
  const Index height = band_height(r, kLanes), bands = ceil_div(rows.outputs, height);
  const Index most_read = (height * rows.down + rows.taps) / rows.up + 2;
  const Index sizes[] = {most_read * columns.inputs * kLanes, height * columns.outputs * kLanes,
                         rows.taps * columns.taps * kLanes};
  const Index count = r.batch * r.channels;
  share(ceil_div(count, kLanes) * bands, threads, sizes, [&](Index item, float** buffers) {
    const Span planes = part(item / bands, kLanes, count);
    const Span band = part(item % bands, height, r.rows.outputs);
    const Reach last = whole_reach(rows, band.end() - 1);
    const Index top = clamped(whole_reach(rows, band.first).input, rows.inputs);
    const Index read = clamped(last.input + last.count, rows.inputs) + 1 - top;
    // Left as they were, idle lanes could hold denormal numbers, which are slow.
    if (planes.count < kLanes) clear(buffers[0], sizes[0]);
    exchange<true>(x, r.planar_x, r.channels, rows.inputs * columns.inputs, planes,
                   {top * columns.inputs, read * columns.inputs}, buffers[0]);
    pack_filter(r, taps, planes.first, kLanes, buffers[2]);
    resample_band(r, buffers[2], kLanes, {buffers[0], top}, {buffers[1], band.first}, band);
    exchange<false>(y, r.planar_y, r.channels, rows.outputs * columns.outputs, planes,
                    {band.first * columns.outputs, band.count * columns.outputs}, buffers[1]);
  });
}

}  // namespace

template <int kWidth>
void resample(const Resampling& r, const float* x, Taps taps, float* y, int threads) {
  const bool has_whole_vectors = !r.planar_x && !r.planar_y && r.channels % kLanes == 0;
  (has_whole_vectors ? directly : through_buffers)(r, x, taps, y, threads);
}

template void resample<kLanes>(const Resampling&, const float*, Taps, float*, int);

}  // namespace dudley::cpu

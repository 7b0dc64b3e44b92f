// Gives a Winograd pass the exact zeros, the ties and the infinities of a direct one.
//
// Winograd's rounding depends on a result's place in its tile, and on the tile's other pixels. So
// windows that repeat are computed again directly, once for each kind, and windows of zeros give
// zeros. What cannot be mended so is done directly: a sample, or for some filters the whole pass.
#pragma once

#include "epilogue.h"
#include "repeats.h"
#include "tally.h"

namespace dudley::cpu {
namespace {

// The forward pass or the input gradient, by one scheme.
using Pass = void (*)(const Conv&, const float*, Filters, const Epilogue&, float*, int threads,
                      const Repeats*);

struct Faithful {
  const Windows w;
  const Pass winograd, direct;
  const Conv& c;
  const float* const source;
  const Filters filters;
  const Epilogue& epilogue;
  float* const result;
  const int threads;
  const Image window{w.side, w.side, w.source.channels}, yield{w.yield, w.yield, w.result.channels};
  const Repeats* repeats = nullptr;

  void run() {
    if (!are_generic(c, filters, threads)) return redo(0, c.batch);
    repeats = RepeatFinder{w}(source, c.batch, threads);
    if (end_of_unfit(0) < c.batch) winograd(c, source, filters, epilogue, result, threads, repeats);
    for (Index first = 0, end; first < c.batch; first = end) {
      end = end_of_unfit(first);
      if (end > first) {
        redo(first, end);
      } else {
        end = mend_from(first);
      }
    }
  }

  bool has(Index sample, Repeats::Verdict verdict) const {
    for (Index group = 0; group < c.groups; ++group) {
      if (repeats[sample * c.groups + group].verdict == verdict) return true;
    }
    return false;
  }

  Index end_of_unfit(Index sample) const {
    while (sample < c.batch && has(sample, Repeats::kUnfit)) ++sample;
    return sample;
  }

  void directly(Conv conv, Index batch, const float* from, const Epilogue& e, float* to) const {
    conv.batch = batch;
    direct(conv, from, {filters.v, filters.scale, nullptr}, e, to, threads, nullptr);
  }

  void redo(Index first, Index end) const {
    Epilogue e = epilogue;
    const Index at = first * w.result.size;
    if (e.sample_scale) e.sample_scale += first;
    if (e.mask) e.mask += at;
    if (e.signs) e.signs += at;
    if (e.kept_mask) e.kept_mask += at;
    directly(c, end - first, source + first * w.source.size, e, result + at);
  }

  // Mends samples until it meets an unfit one or has enough examples, and says where it stopped.
  Index mend_from(Index first) const {
    // Each sample's examples are a stretch of one batch, in which its groups lie side by side.
    Index* starts = reinterpret_cast<Index*>(shared_scratch(4, 2 * (c.batch + 1)));
    Index end = first, examples = 0;
    bool labelled = false;
    for (; end < c.batch && !has(end, Repeats::kUnfit) && examples * window.size < 1 << 20; ++end) {
      starts[end] = examples, labelled |= has(end, Repeats::kLabelled);
      for (Index group = 0; group < c.groups; ++group) {
        examples = most(examples, starts[end] + repeats[end * c.groups + group].kinds);
      }
    }
    if (!labelled) return end;
    starts[end] = examples;
    float* windows = shared_scratch(5, examples * window.size);
    float* values = shared_scratch(6, (examples + 1) * yield.size + kLanes);
    float* zeros = values + examples * yield.size;
    __builtin_memset(zeros, 0, (yield.size + kLanes) * sizeof(float));
    if (examples) {
      share(end - first, threads, [&](Index item) {
        const Index sample = first + item, count = starts[sample + 1] - starts[sample];
        copy_examples(sample, count, windows + starts[sample] * window.size);
      });
      directly(w.lone, examples, windows, Epilogue{}, values);
    }
    const Index bands = ceil_div(w.down.count, kBand);
    share((end - first) * bands, threads, [&](Index item) {
      const Index sample = first + item / bands;
      for (Index group = 0; group < c.groups; ++group) {
        overwrite(sample, group, item % bands * kBand, values + starts[sample] * yield.size, zeros);
      }
    });
    return end;
  }

  static constexpr Index kBand = 2;  // rows of windows

  void copy_examples(Index sample, Index count, float* out) const {
    const Index width = w.source.channels / c.groups;
    __builtin_memset(out, 0, count * window.size * sizeof(float));
    for (Index group = 0; group < c.groups; ++group) {
      const Repeats& found = repeats[sample * c.groups + group];
      const float* image = source + sample * w.source.size + group * width;
      for (Index kind = 0; kind < found.kinds; ++kind) {
        const Index top = found.examples[kind] / w.across.count * w.step - w.down.padding;
        const Index left = found.examples[kind] % w.across.count * w.step - w.across.padding;
        for (Index y = most(0, top); y < least(w.source.height, top + w.side); ++y) {
          for (Index x = most(0, left); x < least(w.source.width, left + w.side); ++x) {
            const Index pixel = (kind * w.side + y - top) * w.side + x - left;
            __builtin_memcpy(out + pixel * window.channels + group * width,
                             image + (y * w.source.width + x) * window.channels,
                             width * sizeof(float));
          }
        }
      }
    }
  }

  // In a band of windows.
  void overwrite(Index sample, Index group, Index top, const float* values,
                 const float* zeros) const {
    const Repeats& found = repeats[sample * c.groups + group];
    if (found.verdict == Repeats::kNone) return;
    const Epilogue e = epilogue;  // copies, which the stores cannot alias
    const Windows own = w;
    const Index width = own.result.channels / c.groups, bottom = least(own.down.count, top + kBand);
    const Span channels{group * width, width};
    for (Index i = top; i < bottom; ++i) {
      for (Index j = 0; j < own.across.count; ++j) {
        const Word label = found.labels[i * own.across.count + j];
        if (label == Repeats::kUnique) continue;
        const float* row = (label ? values + (label - 1) * yield.size : zeros) + channels.first;
        for (Index down = 0; down < own.yield; ++down) {
          for (Index across = 0; across < own.yield; ++across, row += own.result.channels) {
            const Index y = i * own.yield + down - own.down.cropped;
            const Index x = j * own.yield + across - own.across.cropped;
            if (y < 0 || y >= own.result.height || x < 0 || x >= own.result.width) continue;
            const Index pixel = (sample * own.result.height + y) * own.result.width + x;
            finish_pixel(e, row, sample, channels, result, pixel * own.result.channels);
          }
        }
      }
    }
  }
};

}  // namespace
}  // namespace dudley::cpu

// Runs a pass on its cheapest tiles, with the exact zeros, ties and infinities of a direct one.
//
// Windows that repeat are summed directly, once for each kind. What cannot be mended so is done
// directly: a sample, or for some filters the whole pass.
#pragma once

#include "pass.h"

namespace dudley::cpu {
namespace {

struct Faithful {
  static constexpr Index kMostResults = 1 << 22, kWindowFloats = 1 << 20;  // of examples

  const Shape s;
  const float* const source;
  const Filters w;
  const Epilogue& e;
  float* const result;
  const int threads;
  const Index batch = s.c.batch, groups = s.c.groups;

  void run() const {
    const Tiles tiles = cheapest_tiles(s);
    if (tiles.are_direct() || !on_tiles(Tiling(s, tiles))) directly(s.c, source, w, e, result);
  }

  // Whether the filters allow it. Large ones are looked through as they are packed, and in cache.
  bool on_tiles(const Tiling& t) const {
    const Index count = weight_size(s.c);
    const Index at_first = kept_panel_floats(t) ? count : least(count, kItemFloats);
    const Tally start = Tally::of(w.v, at_first, threads);
    const bool is_settled = at_first == count;
    if (!are_generic(s.c, w, start)) return false;
    // After the samples' flags comes room for the search's.
    auto* unfit = shared_scratch<std::uint8_t>(Shared::kFlags, batch * (1 + groups));
    __builtin_memset(unfit, 0, batch);
    Repeats* repeats = RepeatFinder{s, source}(unfit, threads);
    if (repeats) sum_examples(repeats, unfit);
    const Mending mending{s, {s, source, w}, e, unfit, repeats};
    Tally all;
    Pass(t, source, w, e, result, &mending, is_settled ? nullptr : &all).run(threads);
    if (!is_settled &&
        !are_generic(s.c, w, all.seen == count ? all : Tally::of(w.v, count, threads)))
      return false;
    for (Index first = 0, end; first < batch; first = end + 1) {
      for (end = first; end < batch && unfit[end];) ++end;
      if (end == first) continue;
      Conv some = s.c;
      some.batch = end - first;
      directly(some, source + first * s.source.size, w, from_sample(e, first, s.result.size),
               result + first * s.result.size);
    }
    return true;
  }

  void directly(const Conv& c, const float* from, Filters filters, const Epilogue& epilogue,
                float* to) const {
    Pass(Tiling({c, s.kind}, {}), from, filters, epilogue, to).run(threads);
  }

  // A sample's examples of a sort are a stretch of one batch, in which its groups lie side by side.
  void sum_examples(Repeats* repeats, std::uint8_t* unfit) const {
    const int sorts = Windows::sorts(s);
    const Index yield = s.down.phases * s.across.phases * s.result.channels;
    const auto kinds = [&](Index sample, int sort) {
      Index count = 0;
      for (Index item = sample * groups; item < (sample + 1) * groups && !unfit[sample]; ++item) {
        count = most(count, repeats[item * sorts + sort].kinds);
      }
      return count;
    };
    Index total = 0;
    for (Index sample = 0; sample < batch; ++sample) {
      Index own = 0;
      for (int sort = 0; sort < sorts; ++sort) own += kinds(sample, sort) * yield;
      if (total + own > kMostResults) unfit[sample] = true;
      if (!unfit[sample]) total += own;
    }
    float* results = shared_scratch(Shared::kExamples, total);
    for (int sort = 0; sort < sorts; ++sort) {
      const Windows windows = Windows::of(s, sort);
      const Index size = windows.side * s.source.channels;
      for (Index first = 0, end; first < batch; first = end) {
        List<Index> starts(batch - first + 1);
        Index examples = 0;
        for (end = first; end < batch && examples * size < kWindowFloats; ++end) {
          starts.add(examples), examples += kinds(end, sort);
        }
        if (!examples) continue;
        float* copies = shared_scratch(Shared::kWindows, examples * size);
        share(end - first, threads, [&](Index index) {
          const Index sample = first + index;
          float* out = copies + starts[index] * size;
          clear(out, kinds(sample, sort) * size);
          for (Index group = 0; group < groups && !unfit[sample]; ++group) {
            Repeats& found = repeats[(sample * groups + group) * sorts + sort];
            found.results = results + starts[index] * yield;
            copy_examples(windows, found, sample, group, out);
          }
        });
        directly(windows.lone(s, examples), copies, {w.v, w.scale, nullptr}, {}, results);
        results += examples * yield;
      }
    }
  }

  void copy_examples(const Windows& windows, const Repeats& found, Index sample, Index group,
                     float* out) const {
    const WindowRow &down = windows.down, &across = windows.across;
    const Index first = group * s.inputs, step = s.source.channel_step;
    for (Index kind = 0; kind < found.kinds; ++kind) {
      const Index top = found.examples[kind] / across.count * down.step - down.padding;
      const Index left = found.examples[kind] % across.count * across.step - across.padding;
      const Span lines = within(s.source.height, top, down.side, down.spacing);
      const Span columns = within(s.source.width, left, across.side, across.spacing);
      for (Index i = lines.first; i < lines.end(); ++i) {
        for (Index j = columns.first; j < columns.end(); ++j) {
          const float* from = source + s.source.at(sample, top + i * down.spacing,
                                                   left + j * across.spacing, first);
          float* to = out + ((kind * down.side + i) * across.side + j) * s.source.channels + first;
          if (step == 1) __builtin_memcpy(to, from, s.inputs * sizeof(float));
          for (Index k = 0; k < s.inputs && step > 1; ++k) to[k] = from[k * step];
        }
      }
    }
  }
};

}  // namespace
}  // namespace dudley::cpu

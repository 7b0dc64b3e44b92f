// Finds the windows that are all zeros, or equal to another, in each group of each sample.
//
// A quick look at a few channels shows that most images have no equal pixels. In the others, pixels
// are labelled, and then windows by their pixels' labels.
#pragma once

#include "fingerprints.h"
#include "windows.h"

namespace dudley::cpu {
namespace {

// One sort of window in one group of one sample. Pixels and windows that are equal share a label.
struct Repeats {
  static constexpr Word kZeros = 0, kUnique = 1u << 31;

  Word* labels = nullptr;          // of each window, unless all are unique
  Index kinds = 0;                 // of repeated windows, labelled from 1
  Word* examples = nullptr;        // a window of each kind
  const float* results = nullptr;  // of those, summed directly
};

struct RepeatFinder {
  static constexpr Index kMostFloats = 1 << 22;  // of a planar sample, which has to be copied

  const Shape& s;
  const float* const source;
  const Images& images = s.source;
  const Index groups = s.c.groups, width = s.inputs, items = s.c.batch * groups;
  const int sorts = Windows::sorts(s);

  // As [sample][group][sort], or null for none. It flags as `unfit` the samples with an infinity or
  // a NaN, or with too much that repeats or nearly does.
  Repeats* operator()(std::uint8_t* unfit, int threads) const {
    bool overshoots = false;
    Index windows = 0, sheet_size = 0;
    for (int sort = 0; sort < sorts; ++sort) {
      const Windows w = Windows::of(s, sort);
      overshoots |= w.down.overshoots(images.height) || w.across.overshoots(images.width);
      windows = most(windows, w.count);
      sheet_size =
          most(sheet_size, w.down.extent(images.height) * w.across.extent(images.width) + kLanes);
    }
    std::uint8_t* suspect = unfit + s.c.batch;
    int any = 0;
    const Index set_size = Index{1} << Seen::bits_for(most(images.pixels, windows));
    const Index quick_sizes[] = {set_size, images.pixels + images.width + kLanes};
    share(items, threads, quick_sizes, [&](Index item, float** buffers) {
      suspect[item] = overshoots || has_equal_pixels(item, buffers[0], buffers[1]);
      if (suspect[item]) __atomic_store_n(&any, 1, __ATOMIC_RELAXED);
    });
    if (!any) return nullptr;

    const Index record = spread(windows + windows / 4), stride = round_up(width, kLanes);
    Word* records = shared_scratch<Word>(Shared::kLabels, items * sorts * record);
    Repeats* found = shared_scratch<Repeats>(Shared::kRepeats, items * sorts);
    const bool too_large = images.planar && images.pixels * stride > kMostFloats;
    const Index sizes[] = {set_size,      images.pixels + kLanes,
                           images.pixels, sheet_size,
                           sheet_size,    images.planar && !too_large ? images.pixels * stride : 0};
    share(items, threads, sizes, [&](Index item, float** buffers) {
      for (int sort = 0; sort < sorts; ++sort) found[item * sorts + sort] = {};
      if (!suspect[item]) return;
      const Region all{
          item / groups, {0, images.height}, {0, images.width}, {item % groups * width, width}};
      Word *pixels = reinterpret_cast<Word*>(buffers[2]),
           *sheet = reinterpret_cast<Word*>(buffers[3]);
      if (images.planar && !too_large)
        read_inside(source, images, all, {buffers[5], images.width * stride, stride});
      bool fit = !too_large && label_pixels(images.planar ? buffers[5] : image(item),
                                            images.planar ? stride : images.channels, buffers[0],
                                            buffers[1], pixels);
      for (int sort = 0; sort < sorts && fit; ++sort) {
        const WindowLabeller labeller{Windows::of(s, sort), images};
        labeller.lay_out(pixels, sheet, sheet_size);
        fit = labeller.label(sheet, reinterpret_cast<Word*>(buffers[4]), buffers[0],
                             records + (item * sorts + sort) * record, found[item * sorts + sort]);
      }
      if (!fit) __atomic_store_n(unfit + all.sample, 1, __ATOMIC_RELAXED);
    });
    return found;
  }

  const float* image(Index item) const {
    return source + images.at(item / groups, 0, 0, item % groups * width);
  }

  // Or zeros. Windows are a step apart, so if any are equal, so are pixels of that coarser grid.
  bool has_equal_pixels(Index item, void* memory, float* prints) const {
    const Index down = s.down.step, across = s.across.step;
    const Index lines = ceil_div(images.height, down), columns = ceil_div(images.width, across);
    const bool one_run = down == 1 && images.width % across == 0;
    const Index runs = one_run ? 1 : lines, length = one_run ? lines * columns : columns;
    const float* first = image(item);
    for (Index run = 0; run < runs; ++run) {
      const float* start = first + run * down * images.width * images.pixel_step;
      float* out = prints + run * length;
      if (images.planar) {
        fingerprint_planes(start, images.pixels, (length - 1) * across + 1, least(width, 8), out);
        for (Index k = 1; k < length && across > 1; ++k) out[k] = out[k * across];
      } else {
        fingerprint(start, across * images.channels, length, least(width, 16), out);
      }
    }
    const auto value = [&](Index k, Index channel) {
      return first[images.at(0, k / columns * down, k % columns * across, channel)];
    };
    const Seen seen(memory, lines * columns);
    for (Index k = 0; k < lines * columns; ++k) {
      if (prints[k] == 0) {  // as a ReLU often leaves a few channels
        const float* pixel = &first[images.at(0, k / columns * down, k % columns * across, 0)];
        for (Index channel = 0; channel < width; ++channel) {
          prints[k] = prints[k] * kFade + pixel[channel * images.channel_step];
        }
        if (prints[k] == 0) return true;
      }
      const Index like = seen.first_like(
          k, bits_of(prints[k]), DUDLEY_LAMBDA(Index other) {
            bool equal = prints[other] == prints[k];
            for (Index channel = 0; channel < width && equal; ++channel)
              equal = value(k, channel) == value(other, channel);
            return equal;
          });
      if (like != k) return true;
    }
    return false;
  }

  bool label_pixels(const float* pixels, Index step, void* memory, float* prints,
                    Word* labels) const {
    fingerprint(pixels, step, images.pixels, width, prints);
    const Seen seen(memory, images.pixels);
    for (Index k = 0; k < images.pixels; ++k) {
      const float print = prints[k];
      if (!__builtin_isfinite(print)) return false;
      if (print == 0 && are_equal(pixels + k * step, nullptr, width)) {
        labels[k] = Repeats::kZeros;
        continue;
      }
      const Index first = seen.first_like(
          k, bits_of(print), DUDLEY_LAMBDA(Index other) {
            return prints[other] == print &&
                   are_equal(pixels + k * step, pixels + other * step, width);
          });
      if (first == Seen::kCrowded) return false;
      labels[k] = Repeats::kUnique;
      if (first < k) labels[k] = labels[first] = first + 1;
    }
    return true;
  }

  // It works on a sheet of the pixels' labels, with the padding around them.
  struct WindowLabeller {
    const Windows w;
    const Images& images;
    const Index pitch = w.across.extent(images.width);
    const Index max_kinds = least(w.count / 4, kMostFloats / (w.side * images.channels));

    void lay_out(const Word* labels, Word* sheet, Index size) const {
      __builtin_memset(sheet, 0, size * sizeof(Word));
      for (Index y = 0; y < images.height; ++y) {
        __builtin_memcpy(sheet + (y + w.down.padding) * pitch + w.across.padding,
                         labels + y * images.width, images.width * sizeof(Word));
      }
    }

    Index corner(Index y, Index x) const { return y * w.down.step * pitch + x * w.across.step; }

    template <class Visit>
    DUDLEY_INLINE void each_pixel(Visit visit) const {
      for (Index i = 0; i < w.down.side; ++i) {
        for (Index j = 0; j < w.across.side; ++j)
          visit(i * w.down.spacing * pitch + j * w.across.spacing);
      }
    }

    // At each window's corner: kZeros, kUnique if any of its pixels is, or else a hash of them.
    void make_keys(const Word* sheet, Word* keys) const {
      for (Index y = 0; y < w.down.count; ++y) {
        for (Index at = corner(y, 0); at < corner(y, w.across.count); at += kLanes) {
          Words hash{}, all{}, labels;
          each_pixel(DUDLEY_LAMBDA(Index offset) {
            __builtin_memcpy(&labels, sheet + at + offset, sizeof labels);
            hash = hash * 0x01000193 + labels, all |= labels;
            hash ^= hash >> 15;  // or an upsampled image's evenly spaced labels crowd the set
          });
          hash = (all == 0) | (all >= Repeats::kUnique) ? all & Repeats::kUnique : hash << 1 | 1;
          __builtin_memcpy(keys + at, &hash, sizeof hash);
        }
      }
    }

    bool label(const Word* sheet, Word* keys, void* memory, Word* labels, Repeats& out) const {
      make_keys(sheet, keys);
      const Seen seen(memory, w.count);
      const Word columns = w.across.count;
      out.examples = labels + w.count;
      for (Index y = 0, k = 0; y < w.down.count; ++y) {
        for (Index x = 0; x < columns; ++x, ++k) {
          const Index own = corner(y, x);
          const Word key = keys[own];
          labels[k] = key == Repeats::kZeros ? key : Repeats::kUnique;
          if (key == Repeats::kZeros) out.labels = labels;
          if (key % 2 == 0) continue;
          const Index first = seen.first_like(
              k, key, DUDLEY_LAMBDA(Word other) {
                const Index twin = corner(other / columns, other % columns);
                Word differ = keys[twin] ^ key;
                if (!differ)
                  each_pixel(
                      DUDLEY_LAMBDA(Index at) { differ |= sheet[own + at] ^ sheet[twin + at]; });
                return !differ;
              });
          if (first == Seen::kCrowded) return false;
          if (first == k) continue;
          if (labels[first] == Repeats::kUnique) {
            if (out.kinds == max_kinds) return false;
            out.examples[out.kinds] = first, labels[first] = ++out.kinds;
          }
          labels[k] = labels[first], out.labels = labels;
        }
      }
      return true;
    }
  };
};

}  // namespace
}  // namespace dudley::cpu

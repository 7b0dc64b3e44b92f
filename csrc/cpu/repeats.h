// Finds the windows that are all zeros, or equal to another, in each group of each sample.
//
// Equal pixels are found first, and most images have none. Fingerprints only say where to look:
// whatever is called equal has been compared in full.
#pragma once

#include "windows.h"
#include "workers.h"

namespace dudley::cpu {
namespace {

using Word = std::uint32_t;
using Words = Word __attribute__((vector_size(4 * kLanes)));

// Halves the rows, until lane k of the first is the sum of row k. All are summed in one order.
template <int kBlock = kLanes / 2>
DUDLEY_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
  DUDLEY_UNROLL for (int row = 0; row < kBlock; ++row) {
    swap_blocks<kBlock>(rows[row], rows[row + kBlock], Lanes{});
    rows[row] += rows[row + kBlock];
  }
  if constexpr (kBlock > 1) return sum_each<kBlock / 2>(rows);
  return rows[0];
}

// A weighted sum of each of `count` pixels of `width` floats, which is at least a vector. The
// weights are so large that it overflows for any values whose transforms might.
template <class PixelAt>
void fingerprint(PixelAt pixel_at, Index count, Index width, Index ahead, float* out) {
  Vec weights;
  for (int lane = 0; lane < kLanes; ++lane) weights[lane] = 1e22f / (lane + 2.718282f);
  for (Index first = 0; first < count; first += kLanes) {
    const float* pixels[kLanes];
    Vec sums[kLanes] = {};
    for (int row = 0; row < kLanes; ++row) pixels[row] = pixel_at(least(first + row, count - 1));
    for (Index k = 0; k < width; k += kLanes) {
      const Index at = least(k, width - kLanes);
      DUDLEY_UNROLL for (int row = 0; row < kLanes; ++row) {
        prefetch(pixels[row], at + ahead);
        sums[row] = sums[row] * -0.9973f + load(pixels[row] + at);
      }
    }
    DUDLEY_UNROLL for (Vec& sum : sums) sum *= weights;
    store(out + first, sum_each(sums) + 0.f);  // which turns -0 into 0
  }
}

// Without `b`, whether `a` is all zeros.
DUDLEY_INLINE bool are_equal(const float* a, const float* b, Index width) {
  Ints differ{};
  for (Index k = 0; k < width; k += kLanes) {
    const Index at = least(k, width - kLanes);
    differ |= load(a + at) != (b ? load(b + at) : Vec{});
  }
  return !any_lane(differ);
}

// An open-addressed set of items, which it knows by their numbers.
struct Seen {
  static constexpr int kMaxProbes = 32;
  static constexpr Index kCrowded = -1;

  static int bits_for(Index items) { return 66 - __builtin_clzll(most(1, items - 1)); }

  Word* const slots;
  const int bits;

  Seen(void* memory, Index items) : slots(static_cast<Word*>(memory)), bits(bits_for(items)) {
    __builtin_memset(slots, 0, sizeof(Word) << bits);
  }

  // The first item that equals this one, which may be itself.
  template <class Equals>
  DUDLEY_INLINE Index first_like(Index item, Word key, Equals equals) const {
    Index slot = key * 0x9E3779B97F4A7C15ull >> (64 - bits);
    for (int probe = 0; probe < kMaxProbes; ++probe, slot = (slot + 1) & ((Index{1} << bits) - 1)) {
      if (!slots[slot]) return slots[slot] = item + 1, item;
      if (equals(slots[slot] - 1)) return slots[slot] - 1;
    }
    return kCrowded;
  }
};

// The repeats in one group of one sample. Pixels and windows that are equal share a label.
struct Repeats {
  static constexpr Word kZeros = 0, kUnique = 1u << 31;
  // kUnfit: an infinity, a NaN or a huge value was met, or too much that repeats or nearly does.
  enum Verdict { kNone, kLabelled, kUnfit } verdict;
  Index kinds;     // of repeated windows, labelled from 1
  Word* labels;    // of each window
  Word* examples;  // a window of each kind
};

struct RepeatFinder {
  const Windows w;
  const Index groups = w.lone.groups, width = w.source.channels / groups;
  const Index max_kinds = least(w.count / 4, (1 << 22) / (w.side * w.side * w.source.channels));
  // The pixels' labels, with the padding around them.
  const Index pitch = most(w.across.padding + w.source.width, w.across.count* w.step + w.side);
  const Index lines = most(w.down.padding + w.source.height, w.down.count* w.step + w.side);
  const Index sheet_size = lines * pitch + kLanes;

  // As [sample][group].
  const Repeats* operator()(const float* source, Index batch, int threads) const {
    const Index items = batch * groups, record = spread(w.count + max_kinds);
    Word* records = reinterpret_cast<Word*>(shared_scratch(2, items * record));
    auto* found = reinterpret_cast<Repeats*>(shared_scratch(3, items * sizeof(Repeats) / 4));
    const Index sizes[] = {Index{1} << Seen::bits_for(most(w.source.pixels, w.count)),
                           w.source.pixels, sheet_size, sheet_size,
                           round_up(w.source.pixels, kLanes)};
    share(items, threads, sizes, [&](Index item, float** buffers) {
      const float* image = source + item / groups * w.source.size + item % groups * width;
      Word *pixels = reinterpret_cast<Word*>(buffers[1]), *labels = records + item * record;
      Repeats& repeats = found[item] = {Repeats::kLabelled, 0, labels, labels + w.count};
      const Index across = w.step * w.source.channels, down = across * w.source.width;
      const auto label_grid = [&](Index count, auto pixel_at) {
        if (repeats.verdict != Repeats::kLabelled) return;
        fingerprint(pixel_at, count, width, round_up(4096, down), buffers[4]);
        repeats.verdict = label_pixels(pixel_at, count, buffers[4], buffers[0], pixels);
      };
      // Windows are a step apart, so if any are equal, so are pixels of this coarser grid.
      if (w.step > 1) {
        const Word columns = ceil_div(w.source.width, w.step);
        label_grid(ceil_div(w.source.height, w.step) * columns,
                   [=](Word k) { return image + k / columns * down + k % columns * across; });
      }
      label_grid(w.source.pixels,
                 [image, channels = w.source.channels](Index k) { return image + k * channels; });
      if (repeats.verdict != Repeats::kLabelled) return;
      Word *sheet = reinterpret_cast<Word*>(buffers[2]),
           *keys = reinterpret_cast<Word*>(buffers[3]);
      lay_out(pixels, sheet);
      key_windows(sheet, keys);
      repeats.verdict = label_windows(sheet, keys, buffers[0], repeats);
    });
    return found;
  }

  template <class PixelAt>
  Repeats::Verdict label_pixels(PixelAt pixel_at, Index count, const float* prints, void* memory,
                                Word* labels) const {
    const Seen seen(memory, count);
    bool repeats = w.overshoot();
    for (Index k = 0; k < count; ++k) {
      const float print = prints[k];
      Word key;
      __builtin_memcpy(&key, &print, sizeof key);
      if (!__builtin_isfinite(print)) return Repeats::kUnfit;
      if (key == 0 && are_equal(pixel_at(k), nullptr, width)) {
        labels[k] = Repeats::kZeros, repeats = true;
        continue;
      }
      const Index first = seen.first_like(
          k, key, DUDLEY_LAMBDA(Index other) {
            return prints[other] == print && are_equal(pixel_at(k), pixel_at(other), width);
          });
      if (first == Seen::kCrowded) return Repeats::kUnfit;
      labels[k] = Repeats::kUnique;
      if (first < k) labels[k] = labels[first] = first + 1, repeats = true;
    }
    return repeats ? Repeats::kLabelled : Repeats::kNone;
  }

  void lay_out(const Word* labels, Word* sheet) const {
    __builtin_memset(sheet, 0, sheet_size * sizeof(Word));
    for (Index y = 0; y < w.source.height; ++y) {
      __builtin_memcpy(sheet + (y + w.down.padding) * pitch + w.across.padding,
                       labels + y * w.source.width, w.source.width * sizeof(Word));
    }
  }

  // At each window's corner: kZeros, kUnique if any of its pixels is, or else a hash of them.
  void key_windows(const Word* sheet, Word* keys) const {
    for (Index line = 0; line < w.down.count * w.step; line += w.step) {
      for (Index at = line * pitch; at < line * pitch + w.across.count * w.step; at += kLanes) {
        Words hash{}, all{}, labels;
        for (Index i = 0; i < w.side; ++i) {
          for (Index j = 0; j < w.side; ++j) {
            __builtin_memcpy(&labels, sheet + at + i * pitch + j, sizeof labels);
            hash = hash * 0x01000193 + labels, all |= labels;
            hash ^= hash >> 15;  // or an upsampled image's evenly spaced labels crowd the set
          }
        }
        hash = (all == 0) | (all >= Repeats::kUnique) ? all & Repeats::kUnique : hash << 1 | 1;
        __builtin_memcpy(keys + at, &hash, sizeof hash);
      }
    }
  }

  Repeats::Verdict label_windows(const Word* sheet, const Word* keys, void* memory,
                                 Repeats& out) const {
    const Seen seen(memory, w.count);
    const Word columns = w.across.count;
    Repeats::Verdict verdict = Repeats::kNone;
    for (Index y = 0, k = 0; y < w.down.count; ++y) {
      for (Index x = 0; x < columns; ++x, ++k) {
        const Index corner = (y * pitch + x) * w.step;
        const Word key = keys[corner];
        out.labels[k] = key == Repeats::kZeros ? key : Repeats::kUnique;
        if (key == Repeats::kZeros) verdict = Repeats::kLabelled;
        if (key % 2 == 0) continue;
        const Index first = seen.first_like(
            k, key, DUDLEY_LAMBDA(Word other) {
              const Word* twin = sheet + (other / columns * pitch + other % columns) * w.step;
              Word differ = keys[twin - sheet] ^ key;
              for (Index i = 0; i < w.side * pitch && !differ; i += pitch) {
                for (Index j = i; j < i + w.side; ++j) differ |= sheet[corner + j] ^ twin[j];
              }
              return !differ;
            });
        if (first == Seen::kCrowded) return Repeats::kUnfit;
        if (first == k) continue;
        if (out.labels[first] == Repeats::kUnique) {
          if (out.kinds == max_kinds) return Repeats::kUnfit;
          out.examples[out.kinds] = first, out.labels[first] = ++out.kinds;
        }
        out.labels[k] = out.labels[first], verdict = Repeats::kLabelled;
      }
    }
    return verdict;
  }
};

}  // namespace
}  // namespace dudley::cpu

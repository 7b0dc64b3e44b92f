// Moves parts of images, in either layout, to and from sheets: channels-last scratch memory.
#pragma once

#include "epilogue.h"

namespace dudley::cpu {
namespace {

struct Images {
  Index height, width, channels;
  bool planar;
  Index pixels = height * width, size = pixels * channels;
  Index pixel_step = planar ? 1 : channels, channel_step = planar ? pixels : 1;

  Index at(Index sample, Index y, Index x, Index channel) const {
    return sample * size + (y * width + x) * pixel_step + channel * channel_step;
  }
};

Images input_of(const Conv& c) {
  return {c.height, c.width, c.in_channels, c.planar_input && c.height * c.width > 1};
}

Images output_of(const Conv& c) {
  const bool planar = c.planar_output && c.out_height * c.out_width > 1;
  return {c.out_height, c.out_width, c.out_channels, planar};
}

struct Region {
  Index sample;
  Span lines, columns, channels;

  Index pixels() const { return lines.count * columns.count; }

  Region inside(const Images& images) const {
    const Span high = within(images.height, lines.first, lines.count);
    const Span wide = within(images.width, columns.first, columns.count);
    return {sample,
            {lines.first + high.first, high.count},
            {columns.first + wide.first, wide.count},
            channels};
  }
};

// A region's pixels, from its corner. Each has room for whole vectors.
struct Sheet {
  float* values;
  Index down, across;

  float* at(Index line, Index column) const { return values + line * down + column * across; }
};

// Calls visit(offset in planar images, pixels, channels, next, ends a run) for blocks of at most a
// vector's pixels and channels. Each call of next() gives a pixel's place in the sheet.
template <class Visit>
DUDLEY_INLINE void each_planar_block(const Images& images, Region r, Sheet sheet, Visit visit) {
  const bool whole_lines = r.columns.count == images.width;
  const Index runs = whole_lines ? 1 : r.lines.count;
  const Index length = whole_lines ? r.pixels() : r.columns.count;
  const Index gap = sheet.down - r.columns.count * sheet.across;
  for (Index k = 0; k < r.channels.count; k += kLanes) {
    const Span channels{r.channels.first + k, least(kLanes, r.channels.count - k)};
    for (Index run = 0; run < runs; ++run) {
      const Index start = images.at(r.sample, r.lines.first + run, r.columns.first, channels.first);
      Index place = run * sheet.down + k, left = r.columns.count;
      const auto next = DUDLEY_LAMBDA() {
        float* pixel = sheet.values + place;
        place += sheet.across;
        if (__builtin_expect(--left == 0, 0)) left = opaque(r.columns.count), place += gap;
        return pixel;
      };
      for (Index first = 0; first < length; first += kLanes) {
        if (channels.count == kLanes && first + kLanes <= length) {
          visit(start + first, kLanes, Span{channels.first, kLanes}, next,
                first + kLanes == length);
        } else {
          visit(start + first, least(kLanes, length - first), channels, next,
                first + kLanes >= length);
        }
      }
    }
  }
}

// Of a region inside the image. A pixel's last vector is filled up with zeros.
void read_inside(const float* source, const Images images, const Region r, const Sheet sheet) {
  if (images.planar) {
    return each_planar_block(
        images, r, sheet, DUDLEY_LAMBDA(Index at, Index pixels, Span channels, auto next, bool) {
          Vec block[kLanes];
          DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k, at = opaque(at + images.pixels)) {
            prefetch(source, at + 64);
            block[k] = k < channels.count ? load(source + at, pixels) : Vec{};
          }
          transpose(block);
          DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k) {
            if (k < pixels) store(next(), block[k]);
          }
        });
  }
  for (Index i = 0; i < r.lines.count; ++i) {
    const float* from =
        source + images.at(r.sample, r.lines.first + i, r.columns.first, r.channels.first);
    float* to = sheet.at(i, 0);
    const auto copy = DUDLEY_LAMBDA(Index channels) {
      for (Index j = 0; j < r.columns.count; ++j, from += images.channels, to += sheet.across) {
        each_vector(
            channels,
            DUDLEY_LAMBDA(Index k, Index count) { store(to + k, load(from + k, count)); });
      }
    };
    r.channels.count == 2 * kLanes ? copy(2 * kLanes) : copy(r.channels.count);
  }
}

// With zeros for whatever lies outside the image.
void read_padded(const float* source, const Images& images, const Region& r, Sheet sheet) {
  const Region real = r.inside(images);
  const Index top = real.lines.first - r.lines.first, left = real.columns.first - r.columns.first;
  for (Index i = 0; i < r.lines.count && real.pixels() < r.pixels(); ++i) {
    const Index right = left + (real.lines.holds(r.lines.first + i) ? real.columns.count : 0);
    if (left) clear(sheet.at(i, 0), left * sheet.across);
    if (right < r.columns.count)
      clear(sheet.at(i, right), (r.columns.count - right) * sheet.across);
  }
  if (real.pixels())
    read_inside(source, images, real, {sheet.at(top, left), sheet.down, sheet.across});
}

// Planes often share the cache's sets, so each is written some lines at a time.
constexpr Index kPlanarRun = 128;

// From rows of kPlanarRun.
__attribute__((noinline)) void write_planes(const float* rows, Index channels, Index pixels,
                                            const Epilogue e, float* result, Index at,
                                            Index plane) {
  with_gate(
      e, DUDLEY_LAMBDA(auto gate) {
        for (Index k = 0; k < channels; ++k, rows += kPlanarRun, at += plane) {
          each_vector(
              pixels, DUDLEY_LAMBDA(Index first, Index count) {
                prepare_store(gate, e, result, at + first + kPlanarRun);
                activate(gate, e, load(rows + first), result, at + first, count);
              });
        }
      });
}

// Stores a sheet in planar images, through the epilogue.
void write_planar(const Sheet sheet, const Epilogue& e, float* result, const Images images,
                  const Region r) {
  alignas(64) float rows[kLanes * kPlanarRun];
  Index filled = 0;
  each_planar_block(
      images, r, sheet,
      DUDLEY_LAMBDA(Index at, Index pixels, Span channels, auto next, bool ends_run) {
        const Vec bias = bias_of(e, r.sample, channels.first, channels.count);
        Vec block[kLanes];
        DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k) block[k] =
            k < pixels ? load(next()) + bias : Vec{};
        transpose(block);
        DUDLEY_UNROLL for (int k = 0; k < kLanes; ++k)
            store(rows + k * kPlanarRun + filled, block[k]);
        filled += pixels;
        if (!ends_run && filled < kPlanarRun) return;
        write_planes(rows, channels.count, filled, e, result, at + pixels - filled, images.pixels);
        filled = 0;
      });
}

// The same for channels-last images, where the region's pixels may lie some steps apart.
void write_channels_last(const Sheet sheet, const Epilogue e, float* result, const Images& images,
                         const Region r, Index line_step = 1, Index column_step = 1) {
  const Index corner = images.at(r.sample, r.lines.first, r.columns.first, r.channels.first);
  const Index down = line_step * images.width * images.channels;
  const Index across = column_step * images.channels;
  const auto each_pixel = DUDLEY_LAMBDA(auto visit) {
    for (Index i = 0; i < r.lines.count; ++i) {
      const float* from = sheet.at(i, 0);
      for (Index j = 0, at = corner + i * down; j < r.columns.count; ++j, at += across) {
        visit(from + j * sheet.across, at);
      }
    }
  };
  with_gate(
      e, DUDLEY_LAMBDA(auto gate) {
        Index k = 0;
        for (; k + 2 * kLanes <= r.channels.count; k += 2 * kLanes) {
          const Vec low = bias_of(e, r.sample, r.channels.first + k, kLanes);
          const Vec high = bias_of(e, r.sample, r.channels.first + k + kLanes, kLanes);
          each_pixel(DUDLEY_LAMBDA(const float* from, Index at) {
            activate(gate, e, load(from + k) + low, result, at + k, kLanes);
            activate(gate, e, load(from + k + kLanes) + high, result, at + k + kLanes, kLanes);
          });
        }
        for (; k < r.channels.count; k += kLanes) {
          const Index count = r.channels.count - k;
          const Vec bias = bias_of(e, r.sample, r.channels.first + k, count);
          each_pixel(DUDLEY_LAMBDA(const float* from, Index at) {
            activate(gate, e, load(from + k) + bias, result, at + k, count);
          });
        }
      });
}

// Adds `factor` times the sum of a sheet's pixels to `totals`.
void add_pixels(Sheet sheet, Index lines, Index columns, Index channels, float factor,
                float* totals) {
  for (Index k = 0; k < channels; k += kLanes) {
    Vec even{}, odd{};
    for (Index i = 0, j; i < lines; ++i) {
      for (j = 0; j + 1 < columns; j += 2) {
        even += load(sheet.at(i, j) + k), odd += load(sheet.at(i, j + 1) + k);
      }
      if (j < columns) even += load(sheet.at(i, j) + k);
    }
    store(totals + k, load(totals + k, channels - k) + factor * (even + odd), channels - k);
  }
}

}  // namespace
}  // namespace dudley::cpu

// Which pixels of its source each result of a Winograd conv's pass depends on.
#pragma once

#include "simd.h"

namespace dudley::cpu {
namespace {

struct Image {
  Index height, width, channels;
  Index pixels = height * width, size = pixels * channels;
};

// Along one side of the image.
struct WindowRow {
  Index count;
  Index padding;  // before the source's first pixel
  Index cropped;  // results of the first window that lie before the first pixel
};

// Squares of `side` source pixels, `step` apart. Each gives a square of `yield` result pixels.
struct Windows {
  Image source, result;
  Index side, step, yield;
  WindowRow down, across;
  Conv lone;  // whose same pass turns one window into its results
  Index count = down.count * across.count;

  // Whether some hold no pixel whose row and column are multiples of the step.
  bool overshoot() const {
    const auto beyond = [&](WindowRow row, Index length) {
      return row.padding >= side ||
             (row.count - 1) * step - row.padding > (length - 1) / step * step;
    };
    return beyond(down, source.height) || beyond(across, source.width);
  }
};

Image input_of(const Conv& c) { return {c.height, c.width, c.in_channels}; }
Image output_of(const Conv& c) { return {c.out_height, c.out_width, c.out_channels}; }

Conv on_squares(Conv c, Index side, Index padding, Index out_side) {
  c.height = c.width = side, c.pad_h = c.pad_w = padding, c.out_height = c.out_width = out_side;
  return c;
}

Windows forward_windows(const Conv& c) {
  const WindowRow down{c.out_height, c.pad_h, 0}, across{c.out_width, c.pad_w, 0};
  const Conv lone = on_squares(c, c.kernel_h, 0, 1);
  return {input_of(c), output_of(c), c.kernel_h, c.stride_h, 1, down, across, lone};
}

// A window of deltas gives one pixel for each phase of the stride.
Windows gradient_windows(const Conv& c) {
  const Index stride = c.stride_h, side = c.kernel_h / stride;
  const auto row = [&](Index length, Index pad) {
    const Index skipped = least(pad / stride, side - 1), cropped = pad - skipped * stride;
    return WindowRow{ceil_div(length + cropped, stride), side - 1 - skipped, cropped};
  };
  const WindowRow down = row(c.height, c.pad_h), across = row(c.width, c.pad_w);
  const Conv lone = on_squares(c, stride, c.kernel_h - stride, side);
  return {output_of(c), input_of(c), side, 1, stride, down, across, lone};
}

}  // namespace
}  // namespace dudley::cpu

"""Device functions that the kernels share: index arithmetic, kept cheap for the main loops."""

from functools import lru_cache

import triton
import triton.language as tl

# Run-time sizes. Left to itself, the JIT would recompile when one is 1 or a multiple of 16.
SIZES = ("batch", "in_h", "in_w", "out_h", "out_w")


@triton.jit
def widen(index: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    if WIDE:
        index = index.to(tl.int64)
    return index


@triton.jit
def unsigned(index: tl.tensor) -> tl.tensor:
    if index.dtype == tl.int64:
        index = index.to(tl.uint64, bitcast=True)
    else:
        index = index.to(tl.uint32, bitcast=True)
    return index


@triton.jit
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= index < size, in one comparison."""
    return unsigned(index) < unsigned(size.to(index.dtype))


@triton.jit
def split_index(index: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """divmod of a position in a filter. Unsigned, which spares the corrections for a sign."""
    position = tl.cast(index, tl.uint32)
    return (position // SIZE).to(tl.int32), (position % SIZE).to(tl.int32)


@lru_cache(maxsize=4096)
def divisor(size: int) -> tuple[int | None, int | None, int | None]:
    """The arguments with which `divided` divides by `size`. The factor's bits fill an int32."""
    if size == 1:
        return None, None, None
    shift = (size - 1).bit_length() - 1
    return -size, -(-(2 ** (32 + shift)) // size) - 2**32, shift


@triton.jit
def divided(
    index: tl.tensor, negated: tl.tensor, factor: tl.tensor, shift: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """divmod by a run-time size, in three instructions where a division takes some twenty."""
    if negated is None:
        quotient, remainder = index, tl.zeros_like(index)
    else:
        if index.dtype == tl.int64:
            quotient = index // -negated
        else:
            quotient = (tl.umulhi(unsigned(index), unsigned(factor)) >> unsigned(shift)).to(
                tl.int32
            )
        remainder = index + quotient * negated
    return quotient, remainder


@triton.jit
def element_offsets(
    sample: tl.tensor,
    pixel: tl.tensor,
    channel: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
) -> tl.tensor:
    if PLANAR:
        offsets = (sample * CHANNELS + channel) * pixels + pixel
    else:
        offsets = (sample * pixels + pixel) * CHANNELS + channel
    return offsets


@triton.jit
def taps_and_channels(
    block: tl.tensor, lanes: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Split a block of the (tap, channel) axis. The tap is a scalar where it can be."""
    if WIDTH % BLOCK == 0:
        tap, part = split_index(block, WIDTH // BLOCK)
        # Multiplying last shows the compiler the alignment that 16-byte loads need.
        channel = part * BLOCK + lanes
    else:
        tap, channel = split_index(block * BLOCK + lanes, WIDTH)
    return tap, channel


@triton.jit
def load_patches(
    x: tl.tensor,
    sample: tl.tensor,
    out_y: tl.tensor,
    out_z: tl.tensor,
    live: tl.tensor,
    block: tl.tensor,
    lanes: tl.tensor,
    group: tl.tensor,
    in_h: tl.tensor,
    in_w: tl.tensor,
    G: tl.constexpr,
    BLOCK: tl.constexpr,
    PLANAR: tl.constexpr,
) -> tl.tensor:
    """A tile of the im2col matrix: a column of output pixels by one block of filter positions.

    The pixels' share of an address is kept apart from the taps', because a loop changes only one.
    """
    WIDTH: tl.constexpr = G.in_channels // G.groups
    tap, channel = taps_and_channels(block, lanes, WIDTH, BLOCK)
    tap_h, tap_w = split_index(tap, G.kernel_w)
    down, across = tap_h * G.dilation_h - G.pad_h, tap_w * G.dilation_w - G.pad_w
    y, z = out_y * G.stride_h, out_z * G.stride_w
    if G.pad_h > 0:
        live &= within(y + down, in_h)
    if G.pad_w > 0:
        live &= within(z + across, in_w)
    if G.kernel_h * G.kernel_w * WIDTH % BLOCK != 0:
        live &= tap < G.kernel_h * G.kernel_w
    pixels = in_h * in_w
    corner = element_offsets(sample, y * in_w + z, group * WIDTH, pixels, G.in_channels, PLANAR)
    onward = element_offsets(0, down * in_w + across, channel, pixels, G.in_channels, PLANAR)
    return tl.load(x + corner + onward, mask=live, other=0.0)

"""Device functions that the kernels share."""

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
def zero_tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Triton 3.6 cannot make a shape from a constant tuple's fields, but can from arguments."""
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores drop the low 13 bits, which would shrink every layer's output a little."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)  # the carry can turn a NaN into a zero


@triton.jit
def accumulate(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """acc + a @ b. For TF32, `b` is already rounded."""
    if TF32:
        acc = tl.dot(round_to_tf32(a), b, acc, input_precision="tf32")
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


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
        tap = block // (WIDTH // BLOCK)
        # Multiplying last shows the compiler the alignment that 16-byte loads need.
        channel = block % (WIDTH // BLOCK) * BLOCK + lanes
    else:
        position = block * BLOCK + lanes
        tap = position // WIDTH
        channel = position % WIDTH
    return tap, channel


@triton.jit
def load_patches(
    x: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    group: tl.tensor,
    batch: tl.tensor,
    in_h: tl.tensor,
    in_w: tl.tensor,
    out_h: tl.tensor,
    out_w: tl.tensor,
    G: tl.constexpr,
    BLOCK: tl.constexpr,
    PLANAR: tl.constexpr,
) -> tl.tensor:
    """A tile of the im2col matrix: output pixels `row` by one block of filter positions."""
    WIDTH: tl.constexpr = G.in_channels // G.groups
    line = row // out_w
    sample = (line // out_h)[:, None]
    tap, channel = taps_and_channels(block, tl.arange(0, BLOCK)[None, :], WIDTH, BLOCK)
    y = (line % out_h * G.stride_h - G.pad_h)[:, None] + tap // G.kernel_w * G.dilation_h
    z = (row % out_w * G.stride_w - G.pad_w)[:, None] + tap % G.kernel_w * G.dilation_w
    inside = (sample < batch) & (y >= 0) & (y < in_h) & (z >= 0) & (z < in_w)
    if G.kernel_h * G.kernel_w * WIDTH % BLOCK != 0:
        inside &= tap < G.kernel_h * G.kernel_w
    offsets = element_offsets(
        sample, y * in_w + z, group * WIDTH + channel, in_h * in_w, G.in_channels, PLANAR
    )
    return tl.load(x + offsets, mask=inside, other=0.0)

"""The matrix product inside the convs, in each arithmetic.

Both operands go from shared memory to the tensor cores untouched. Any arithmetic on one would take
it through registers, which Triton 3.6 overwrites too early (triton-lang/triton#9433). So TF32
activations are not rounded: the tensor cores truncate them, and the sum is corrected for that.
"""

import math

import triton
import triton.language as tl

# Truncation loses half a unit of 2^-10 on average, of a mantissa that is log-uniform in [1, 2).
# With that taken out, its error is 1.05 times rounding's.
TRUNCATION_GAIN = tl.constexpr(1 + 2**-11 / (2 * math.log(2)))


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)  # the carry can turn a NaN into a zero


@triton.jit
def start_product(
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SLICES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Zeros, and a step's positions along the left and the right operand.

    With several slices, each warp sums a share of every step, along a first axis.
    """
    if SLICES == 1:
        acc, lanes = tl.zeros((ROWS, COLUMNS), tl.float32), tl.arange(0, DEPTH)
    else:
        acc = tl.zeros((SLICES, ROWS, COLUMNS), tl.float32)
        lanes = tl.arange(0, SLICES)[:, None] * (DEPTH // SLICES) + tl.arange(0, DEPTH // SLICES)
    return acc, tl.expand_dims(lanes, -2), tl.expand_dims(lanes, -1)


@triton.jit
def accumulate(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, acc, input_precision="tf32" if TF32 else "ieee")


@triton.jit
def end_product(acc: tl.tensor, TRUNCATED_OPERANDS: tl.constexpr) -> tl.tensor:
    if len(acc.shape) == 3:
        acc = tl.sum(acc, axis=0)
    if TRUNCATED_OPERANDS > 0:
        acc *= TRUNCATION_GAIN**TRUNCATED_OPERANDS
    return acc

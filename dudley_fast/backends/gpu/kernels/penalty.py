"""The two ends of the closed-form R1, for g = dh/dx:

squared norms    q = |g|^2
tangent seed     u = c x + 2 e g          with one c and one e a sample
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import blank, launch
from .tiles import ceil_div

BLOCK = 2048


@triton.jit
def squared_norms_kernel(
    g: tl.tensor, out: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        position = start + tl.arange(0, BLOCK)
        values = tl.load(g + sample * length + position, mask=position < length, other=0.0)
        squares += values.to(tl.float32) * values.to(tl.float32)
    tl.store(out + sample, tl.sum(squares))


@triton.jit(do_not_specialize=("penalised",))
def tangent_seed_kernel(
    x: tl.tensor,
    g: tl.tensor,
    c: tl.tensor,
    e: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    penalised: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    blocks = tl.cdiv(length, BLOCK)
    sample = program // blocks
    position = program % blocks * BLOCK + tl.arange(0, BLOCK)
    offsets, inside = sample * length + position, position < length
    u = tl.load(x + offsets, mask=inside, other=0.0).to(tl.float32)
    u *= tl.load(c + sample).to(tl.float32)
    if sample < penalised:
        slopes = tl.load(g + offsets, mask=inside, other=0.0).to(tl.float32)
        u += 2.0 * tl.load(e + sample) * slopes
    tl.store(out + offsets, u.to(out.dtype.element_ty), mask=inside)


def squared_norms(g: Tensor) -> Tensor:
    out = blank(g, (len(g),), torch.float32)
    launch(squared_norms_kernel, len(g), g, out, g.numel() // len(g), 4 * BLOCK, warps=16)
    return out


def tangent_seed(x: Tensor, g: Tensor, c: Tensor, e: Tensor) -> Tensor:
    """`x` and `g` are dense in the same layout. Only the first `len(g)` samples have R1."""
    out = torch.empty_like(x)
    length = x.numel() // len(x)
    programs = len(x) * ceil_div(length, BLOCK)
    launch(tangent_seed_kernel, programs, x, g, c, e, out, length, len(g), BLOCK, warps=8)
    return out

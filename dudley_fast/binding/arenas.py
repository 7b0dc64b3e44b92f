"""Puts a recorded pass's small buffers into a few large ones.

An allocation costs the host about as much as a launch, and saving a tensor costs more. Each replay
allocates its arenas anew, so nothing that autograd has saved is ever overwritten.
"""

from collections.abc import Mapping

import torch

from .forms import Form
from .recording import Buffer

# Larger ones are left to the allocator, which frees each in time and can reuse its memory.
BUFFER_LIMIT, CPU_BUFFER_LIMIT, ARENA_LIMIT = 2**21, 2**20, 2**24
ALIGNMENT = 256  # bytes, as cuDNN's and cuBLAS's fastest kernels want

Lifetime = tuple[int, int]  # the first and the last call that use a buffer
Place = tuple[Buffer, int]  # an arena, and an offset in it


def packed(lifetimes: Mapping[Buffer, Lifetime]) -> dict[Buffer, Place]:
    """Places in one arena, which those that are never alive together may share."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.form.nbytes):
        size = -(-buffer.form.nbytes // ALIGNMENT) * ALIGNMENT
        (first, last), offset = lifetimes[buffer], 0
        taken = (
            span
            for other, span in spans.items()
            if lifetimes[other][0] <= last and first <= lifetimes[other][1]
        )
        for start, end in sorted(taken):
            if offset + size <= start:
                break
            offset = max(offset, end)
        limit = CPU_BUFFER_LIMIT if buffer.form.device.type == "cpu" else BUFFER_LIMIT
        if size <= limit and offset + size <= ARENA_LIMIT:
            spans[buffer] = offset, offset + size
    if len(spans) < 2:
        return {}
    shape = torch.Size([max(end for _, end in spans.values())])
    arena = Buffer("blank", Form(shape, (1,), torch.uint8, next(iter(spans)).form.device))
    return {buffer: (arena, start) for buffer, (start, _) in spans.items()}

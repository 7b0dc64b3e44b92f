"""Double backward on sharded parameters.

FSDP and DeepSpeed's ZeRO-3 expect one backward pass. They release a layer's parameters after the
one that takes the input gradient, and may not gather them for the one through it.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..binding import Saved


def may_be_sharded() -> bool:
    return dist.is_available() and dist.is_initialized()


def lasting(ctx: Any, saved: Saved) -> Saved:
    """What `Stack` saved, for a pass under `create_graph`. Its parameters become copies too."""
    if not may_be_sharded():
        return saved
    start, end = (len(saved.first(count).tensors) for count in (1, 2))
    parameters = ctx.parameters.with_plain(saved.tensors[start:end])
    for parameter in parameters:
        if hasattr(parameter, "ds_id"):  # ZeRO-3's mark
            gather_for_gradient(parameter)
    addresses = {parameter.data_ptr() for parameter in parameters}
    ctx.parameters.take_copies(ctx.passes.have_their_forms)
    copies = (t.clone() if t.data_ptr() in addresses else t for t in saved.tensors[:end])
    return saved._replace(tensors=(*copies, *saved.tensors[end:]))


def gather_for_gradient(parameter: Any) -> None:
    """Autograd cannot store a gradient in a parameter that ZeRO-3 has left with no elements."""

    def gather(grad: Tensor) -> None:
        parameter.all_gather()

    if parameter.requires_grad and not hasattr(parameter, "dudley_fast_gathering"):
        parameter.dudley_fast_gathering = parameter.register_hook(gather)

"""Calculates each kernel's FLOPs, bytes and least possible time. Nothing is run or measured.

python -m bench.floors > docs/floors.md
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

import dudley_fast as df
from dudley_fast.binding import forget_bindings

from .markdown import markdown

# An H100 SXM's dense peak rates, from its data sheet.
BYTES_A_SECOND = 3.35e12
FLOP_A_SECOND = {torch.bfloat16: 989e12, torch.float32: 495e12}

INTRODUCTION = """\
# Calculated floors

**These figures are calculated, not measured.** `python -m bench.floors > docs/floors.md` makes this
page from the launches of a step, on any machine.

Bytes count each tensor of a launch once, split-K's partial sums included. A launch's floor is the
larger of its FLOPs over the tensor cores' peak rate and its bytes over the memory's, for an
H100 SXM: 989 TFLOP/s in bf16, 495 in TF32, and 3.35 TB/s. Work that stays in the L2 cache can beat
the memory term. Launch overhead and PyTorch's own ops (Adam among them) are left out. With the CUDA
extension, the weight-norm rows take one launch a network and pass. MB are those of bf16.\
"""


def launch_costs(
    work: Callable[[torch.dtype], object], dtype: torch.dtype
) -> dict[str, Counter[str]]:
    costs: dict[str, Counter[str]] = defaultdict(Counter)

    def record(kernel: Any, grid: object) -> Callable[..., None]:
        def launch(*args: Any, **options: Any) -> None:
            named = dict(zip(kernel.arg_names, args, strict=True))
            name, flop = kernel.fn.__name__.removesuffix("_kernel"), 0
            if shape := named.get("G"):
                name += f" {shape.in_channels}-{shape.out_channels}"
                outputs = named["batch"] * named["out_h"] * named["out_w"] * shape.out_channels
                flop = 2 * outputs * shape.filter_length
            tensors = {value for value in tree_leaves(args) if isinstance(value, Tensor)}
            size = sum(tensor.nbytes for tensor in tensors)
            floor = max(flop / FLOP_A_SECOND[dtype], size / BYTES_A_SECOND)
            costs[name].update(launches=1, flop=flop, bytes=size, floor=floor)

        return launch

    forget_bindings()  # a pass that comes again is recorded, which takes a driver
    with mock.patch.object(KernelInterface, "__getitem__", record), df.use_backend("triton"):
        work(dtype)
    return costs


def critic_step(dtype: torch.dtype, size: int = 64, width: int = 32) -> None:
    images = torch.empty(64, 3, size, size, device="meta", dtype=dtype)
    critic = df.models.dudley_critic(size, 3, width).to("meta", dtype)
    df.DudleyLoss().critic(critic, images, images).loss.backward()


def generator_step(dtype: torch.dtype) -> None:
    generator = df.models.dudley_generator().to("meta", dtype)
    critic = df.models.dudley_critic().to("meta", dtype).requires_grad_(False)
    fake = generator(torch.empty(64, 100, device="meta", dtype=dtype))
    df.DudleyLoss().generator(critic, fake).backward()


def floor_table(work: Callable[[torch.dtype], object]) -> str:
    half, single = (launch_costs(work, dtype) for dtype in FLOP_A_SECOND)
    for costs in (half, single):
        costs["total"] = sum(costs.values(), Counter())
    rows = [["Kernel, channels", "Launches", "GFLOP", "MB", "bf16 floor, us", "TF32 floor, us"]]
    for name, cost in half.items():
        amounts = (
            cost["flop"] / 1e9,
            cost["bytes"] / 1e6,
            cost["floor"] * 1e6,
            single[name]["floor"] * 1e6,
        )
        rows.append([name, str(cost["launches"]), *(f"{amount:.1f}" for amount in amounts)])
    return markdown(rows, text_columns=1)


def page() -> str:
    sections = {
        "Critic step with R1, 64 x 64, batch 64": critic_step,
        "Generator step, 64 x 64, batch 64": generator_step,
        "Critic step with R1, 256 x 256, widths 64 to 512, batch 64": lambda dtype: critic_step(
            dtype, 256, 64
        ),
    }
    tables = [f"## {title}\n\n{floor_table(work)}" for title, work in sections.items()]
    return "\n\n".join([INTRODUCTION, *tables]) + "\n"


if __name__ == "__main__":
    print(page(), end="")

"""The "auto" back end on a GPU: each conv pass takes the fastest of cuDNN and Triton's tiles."""

import hashlib
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton
import triton.testing
from torch import Tensor

from .. import kernels
from ..caches import cache_folder
from ..geometry import Geometry, Size
from ..kernels.conv_forward import forward_product
from ..kernels.conv_weight_grad import bias_grad, weight_grad_product
from ..kernels.epilogue import apply_epilogue
from ..kernels.tiles import TILES, Product, Tile, suitable_tiles
from ..layout import channels_last, is_channels_last, laid_out
from ..specs import Epilogue, Filters, PartialGrads, Result
from . import torch_convs
from .triton import TritonBackend, WeightNormKernels, input_grad_work
from .tuner import BASELINE, Contest, Tuner, WinnerStore

Outcome = TypeVar("Outcome", Result, PartialGrads)

TILES_BY_NAME = {str(tile): tile for tiles in TILES.values() for tile in tiles}

# The largest difference allowed from cuDNN, relative to its largest value: a few roundings.
TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-8, "tf32": 2**-8, "ieee": 2**-13}


def gpu_tuner(device: torch.device) -> Tuner:
    sources = b"".join(
        path.read_bytes() for path in sorted(Path(kernels.__file__).parent.glob("*.py"))
    )
    setting = (
        f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, "
        f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, "
        f"Triton {triton.__version__}, kernels {hashlib.sha256(sources).hexdigest()[:12]}"
    )

    def seconds(work: Callable[[], object]) -> float:
        with torch.cuda.device(device):
            return float(triton.testing.do_bench(work, warmup=1, rep=5, return_mode="median")) / 1e3

    def is_capturing() -> bool:
        with torch.cuda.device(device):
            return bool(torch.cuda.is_current_stream_capturing())

    return Tuner(WinnerStore(cache_folder(), setting), seconds, is_capturing)


def totals(outcome: Result | PartialGrads) -> list[Tensor]:
    """What all candidates must agree on, however they split their sums."""
    if isinstance(outcome, PartialGrads):
        return [parts.sum(0, dtype=torch.float32) for parts in outcome[:2] if parts is not None]
    return [outcome.values] + ([] if outcome.moments is None else [outcome.moments.sum(1)])


def agrees(outcome: Outcome, expected: Outcome, tolerance: float) -> bool | None:
    truths = totals(expected)
    peaks = [truth.abs().max().item() for truth in truths]
    if not all(peak < torch.inf for peak in peaks) or peaks[0] == 0:
        return None  # an overflowed or all-zero result would let a wrong kernel through
    for value, truth, peak in zip(totals(outcome), truths, peaks, strict=True):
        if not (value - truth).abs().max().item() <= tolerance * peak:
            return False
    if isinstance(outcome, Result) and outcome.mask is not None and expected.mask is not None:
        # Values within a rounding of zero may fall on either side.
        return (outcome.mask != expected.mask).sum().item() <= 1 + outcome.mask.numel() // 16
    return True


def sum_splits(outcome: Result | PartialGrads) -> object:
    """Split-K's partials have to be read once more, which is part of its cost."""
    return outcome.weight.sum(0) if isinstance(outcome, PartialGrads) else None


def finished(values: Tensor, epilogue: Epilogue, groups: int) -> Result:
    """cuDNN's result with the epilogue in one more launch, if it has anything to do."""
    if epilogue.bias is None and epilogue.slope is None and not epilogue.moments:
        return Result(laid_out(values, epilogue.planar).detach())
    return apply_epilogue(values, epilogue, groups)


def signature(epilogue: Epilogue) -> str:
    """The steps that the epilogue has, which each compile to another kernel."""
    steps = zip(Epilogue._fields, epilogue, strict=True)
    return "+".join(name for name, step in steps if step is not None and step is not False)


class TunedBackend(TritonBackend):
    def __init__(self, weight_norm: WeightNormKernels, tuner: Tuner) -> None:
        super().__init__(weight_norm)
        self.tuner = tuner

    def fastest(
        self,
        family: tuple[Hashable, ...],
        source: Tensor,
        product: Product,
        on_cudnn: Callable[[], Outcome],
        on_tile: Callable[[Tile], Outcome],
        forced: Tile | None,
    ) -> Outcome:
        if forced:
            return on_tile(forced)
        family = (*family, source.dtype, product.arithmetic, is_channels_last(source))
        # Sizes within a factor of two share a winner, so that batches of all sizes tune little.
        scale = product.rows.bit_length(), product.depth.bit_length()

        def contest() -> Contest:
            candidates: dict[str, Callable[[], Any]] = {BASELINE: on_cudnn}
            candidates |= {str(tile): partial(on_tile, tile) for tile in suitable_tiles(product)}
            tolerance = TOLERANCES.get(source.dtype) or TOLERANCES[product.arithmetic]
            return Contest(candidates, partial(agrees, tolerance=tolerance), sum_splits, family)

        winner = self.tuner.choose((family, scale, torch.backends.cudnn.benchmark), contest)
        return on_cudnn() if winner == BASELINE else on_tile(TILES_BY_NAME[winner])

    def conv(
        self,
        x: Tensor,
        filters: Filters,
        geometry: Geometry,
        epilogue: Epilogue,
        tile: Tile | None = None,
    ) -> Result:
        def on_cudnn() -> Result:
            values = torch_convs.conv(x, filters.weight, None, geometry)
            return finished(values, epilogue, geometry.groups)

        on_tile = partial(super().conv, x, filters, geometry, epilogue)
        family = "forward", geometry, signature(epilogue)
        return self.fastest(family, x, forward_product(x, geometry), on_cudnn, on_tile, tile)

    def input_grad(
        self,
        dy: Tensor,
        filters: Filters,
        geometry: Geometry,
        size: Size,
        epilogue: Epilogue,
        tile: Tile | None = None,
    ) -> Result:
        def on_cudnn() -> Result:
            values = torch_convs.input_grad(dy, filters.weight, geometry, size)
            return finished(values, epilogue, geometry.groups)

        on_tile = partial(super().input_grad, dy, filters, geometry, size, epilogue)
        as_run, _, product = input_grad_work(dy, geometry, size, epilogue)
        family = "input gradient", as_run, signature(epilogue)
        return self.fastest(family, dy, product, on_cudnn, on_tile, tile)

    def weight_grad(
        self,
        x: Tensor,
        dy: Tensor,
        geometry: Geometry,
        with_bias: bool,
        sample_scale: Tensor | None = None,
        tile: Tile | None = None,
    ) -> PartialGrads:
        def on_cudnn() -> PartialGrads:
            weight = channels_last(torch_convs.weight_grad(x, dy, geometry))
            return PartialGrads(weight[None], bias_grad(dy, sample_scale) if with_bias else None)

        on_tile = partial(super().weight_grad, x, dy, geometry, with_bias, sample_scale)
        family = "weight gradient", geometry, with_bias, sample_scale is not None
        return self.fastest(family, x, weight_grad_product(dy, geometry), on_cudnn, on_tile, tile)

"""The "auto" back end on a GPU: each conv pass takes the fastest of cuDNN and Triton's tiles."""

import hashlib
from collections.abc import Callable, Hashable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from ... import _torch
from ...caches import cache_folder
from ...layout import is_channels_last
from ...plan.geometry import Geometry, Size
from ...specs import Epilogue, Pair, PartialGrads, Result
from . import cudnn, kernels
from .agreement import TOLERANCES, Outcome, Terms, agrees
from .kernels.compiling import Compiler
from .kernels.conv_forward import forward_product
from .kernels.conv_weight_grad import weight_grad_product
from .kernels.filters import Filters
from .kernels.launch import is_hopper
from .kernels.tiles import ALL_TILES, Product, Tile, conv_candidates, weight_grad_candidates
from .triton import TritonBackend, WeightNormKernels, input_grad_work
from .tuner import BASELINE, Contest, Tuner, WinnerStore

TILES_BY_NAME = {str(tile): tile for tiles in ALL_TILES.values() for tile in tiles}
TIMED_CALLS, TIMED_ROUNDS = 4, 3
HEAD_START_CYCLES = 2_000_000  # about a millisecond


def gpu_seconds(work: Callable[[], object]) -> float:
    """The GPU's time for `work`, back to back. As in a step, small operands stay in L2."""
    work()
    rounds = []
    for _ in range(TIMED_ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        _torch.keep_gpu_busy(HEAD_START_CYCLES)  # so that the GPU never waits for the host
        start.record()
        for _ in range(TIMED_CALLS):
            work()
        end.record()
        end.synchronize()
        rounds.append(start.elapsed_time(end))
    return float(min(rounds)) / TIMED_CALLS / 1e3


@cache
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
            return gpu_seconds(work)

    def is_capturing() -> bool:
        with torch.cuda.device(device):
            return bool(torch.cuda.is_current_stream_capturing())

    return Tuner(WinnerStore(cache_folder(), setting), Compiler(), seconds, is_capturing)


def sum_splits(outcome: Result | PartialGrads) -> object:
    """Split-K's partials have to be read once more, which is part of its cost."""
    return outcome.weight.sum(0) if isinstance(outcome, PartialGrads) else None


def signature(epilogue: Epilogue) -> str:
    """The steps that the epilogue has, which each compile to another kernel."""
    steps = zip(Epilogue._fields, epilogue._replace(written=False), strict=True)
    return "+".join(name for name, step in steps if step is not None and step is not False)


class TunedBackend(TritonBackend):
    def __init__(self, weight_norm: WeightNormKernels, tuner: Tuner) -> None:
        super().__init__(weight_norm)
        self.tuner = tuner

    def fastest(
        self,
        family: tuple[Hashable, ...],
        terms: Terms,
        product: Product,
        tiles_for: Callable[[Product, bool], list[Tile]],
        on_cudnn: Callable[[], Outcome],
        on_tile: Callable[[Tile], Outcome],
        forced: Tile | None,
    ) -> Outcome:
        if forced:
            return on_tile(forced)
        source = terms.left
        family = (*family, source.dtype, product.arithmetic, is_channels_last(source))
        # Sizes within a factor of two share a winner, so that batches of all sizes tune little.
        scale = product.rows.bit_length(), product.depth.bit_length()

        def contest() -> Contest:
            candidates: dict[str, Callable[[], Any]] = {BASELINE: on_cudnn}
            for tile in tiles_for(product, is_hopper(source.device)):
                candidates[str(tile)] = partial(on_tile, tile)
            tolerance = TOLERANCES.get(source.dtype) or TOLERANCES[product.arithmetic]
            check = partial(agrees, terms=terms, tolerance=tolerance)
            return Contest(candidates, check, sum_splits, family)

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
        on_cudnn = partial(cudnn.conv, x, filters, geometry, epilogue)
        if geometry.frames:
            return on_cudnn()
        on_tile = partial(super().conv, x, filters, geometry, epilogue)
        family = "forward", geometry, signature(epilogue)
        product = forward_product(x, geometry)
        terms = Terms(x, filters.weight, product.depth, epilogue.partner)
        return self.fastest(family, terms, product, conv_candidates, on_cudnn, on_tile, tile)

    def input_grad(
        self,
        dy: Tensor,
        filters: Filters,
        geometry: Geometry,
        size: Size,
        epilogue: Epilogue,
        tile: Tile | None = None,
    ) -> Result:
        on_cudnn = partial(cudnn.input_grad, dy, filters, geometry, size, epilogue)
        if geometry.frames:
            return on_cudnn()
        on_tile = partial(super().input_grad, dy, filters, geometry, size, epilogue)
        as_run, _, product = input_grad_work(dy, geometry, size, epilogue)
        family = "input gradient", as_run, signature(epilogue)
        terms = Terms(dy, filters.weight, product.depth, epilogue.partner)
        return self.fastest(family, terms, product, conv_candidates, on_cudnn, on_tile, tile)

    def weight_grad(
        self,
        x: Tensor,
        dy: Tensor,
        geometry: Geometry,
        with_bias: bool,
        sample_scale: Tensor | None = None,
        also: Pair | None = None,
        tile: Tile | None = None,
    ) -> PartialGrads:
        on_cudnn = partial(cudnn.weight_grad, x, dy, geometry, with_bias, sample_scale, also)
        if geometry.frames:
            return on_cudnn()
        on_tile = partial(super().weight_grad, x, dy, geometry, with_bias, sample_scale, also)
        family = "weight gradient", geometry, with_bias, sample_scale is not None, also is not None
        product = weight_grad_product(dy, geometry)
        terms = Terms(x, dy, product.depth, sample_scale, also)
        return self.fastest(family, terms, product, weight_grad_candidates, on_cudnn, on_tile, tile)

"""cuDNN's three conv passes, with our epilogue."""

from torch import Tensor

from ...layout import channels_last, laid_out
from ...plan.geometry import Geometry, Size
from ...specs import Epilogue, Pair, PartialGrads, Result
from ..aten import convs
from .kernels.conv_weight_grad import bias_grad
from .kernels.epilogue import apply_epilogue
from .kernels.filters import Filters


def finished(values: Tensor, epilogue: Epilogue, groups: int) -> Result:
    """The epilogue is one more launch, if it has anything to do."""
    steps = epilogue.bias, epilogue.addend, epilogue.slope, epilogue.late_addend
    if all(step is None for step in steps) and not (epilogue.moments or epilogue.planar_copy):
        return Result(laid_out(values, epilogue.planar).detach())
    return apply_epilogue(values, epilogue, groups)


def conv(x: Tensor, filters: Filters, geometry: Geometry, epilogue: Epilogue) -> Result:
    return finished(convs.conv(x, filters.weight, None, geometry), epilogue, geometry.groups)


def input_grad(
    dy: Tensor, filters: Filters, geometry: Geometry, size: Size, epilogue: Epilogue
) -> Result:
    values = convs.input_grad(dy, filters.weight, geometry, size)
    return finished(values, epilogue, geometry.groups)


def weight_grad(
    x: Tensor,
    dy: Tensor,
    geometry: Geometry,
    with_bias: bool,
    sample_scale: Tensor | None,
    also: Pair | None,
) -> PartialGrads:
    weight = channels_last(convs.weight_grad(x, dy, geometry, also=also)[0])
    return PartialGrads(weight[None], bias_grad(dy, sample_scale) if with_bias else None)

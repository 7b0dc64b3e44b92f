"""`accelerate` for `nn.Sequential` models."""

from typing import Any

from torch import Tensor, nn

from ..autograd.upsampling import upsample
from ..dispatch import checked_input, is_traced, run_layers
from ..layout import looks_planar
from .recognise import leaves
from .runs import Run, longest_run
from .upsampling import longest_trunk


class FusedSequential(nn.Sequential):
    """Runs its children's fusable stretches as single ops, and the others as they are.

    The stretches are found anew at each call, so later hooks, edits and mode changes all count.
    """

    fuses_its_children = True

    def forward(self, input: Any) -> Any:
        if is_traced():
            return super().forward(input)
        modules, x = list(leaves(self)), input
        while modules:
            run = longest_run(modules, x)
            if run is not None and not is_lone_plain_layer(run):
                x, modules = execute(run, x), modules[run.length :]
            elif blocks := longest_trunk(modules, x):
                x = checked_input(x, [block.layer for block in blocks])
                x, modules = upsample(x, blocks, looks_planar(x)), modules[3 * len(blocks) - 2 :]
            else:
                x = modules.pop(0)(x)
        return x


def is_lone_plain_layer(run: Run) -> bool:
    """Such a layer has nothing to fuse."""
    first = run.layers[0]
    return len(run.layers) == 1 and first.g is None and first.slope is None


def reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)


def execute(run: Run, x: Tensor) -> Tensor:
    x = reshaped(x, run.input_images)
    planar = len(run.output_shape) != 4 or looks_planar(x)
    return reshaped(run_layers(x, run.layers, planar), run.output_shape)


def accelerate(model: nn.Module) -> nn.Sequential:
    """`model` on the fused ops: the same children, parameters, hooks and state_dict keys.

    `model` itself stays as it is, so it can serve as the reference.
    """
    if type(model) not in (nn.Sequential, FusedSequential):
        raise TypeError(
            f"model must be an nn.Sequential, not {type(model).__name__}. Accelerate the "
            "Sequentials inside it, as in `model.main = accelerate(model.main)`"
        )
    fused = FusedSequential()
    vars(fused).update(vars(model))
    return fused

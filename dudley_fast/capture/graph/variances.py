"""A variance along one axis, as a minibatch deviation takes, in two passes.

On a CPU, torch's own costs about 20 ns a value.
"""

from torch import Tensor, float32
from torch.fx import Graph

from .nodes import arguments_of, as_tuple, example, nodes_in

FEWEST_VALUES = 2**13  # for which it is worth more ops


def variance(x: Tensor, axis: int, correction: int, keepdim: bool) -> Tensor:
    is_large = x.numel() >= FEWEST_VALUES and x.shape[axis] > correction
    if not (is_large and x.is_contiguous() and x.dtype == float32):
        return x.var(axis, correction=correction, keepdim=keepdim)
    shifted = x - x.detach().narrow(axis, 0, 1)  # so that equal values give exactly 0
    centred = shifted - shifted.mean(axis, keepdim=True)
    return (centred * centred).sum(axis, keepdim=keepdim) / (x.shape[axis] - correction)


def replace_variances(graph: Graph) -> None:
    for node in graph.nodes:
        if (given := arguments_of(node, "var")) is None:
            continue
        x, axes = given["input"], as_tuple(given["dim"])
        correction = given.get("correction", given.get("unbiased"))
        options = *axes, 1 if correction is None else correction, given["keepdim"]
        is_plain = list(map(type, axes)) == [int] and not nodes_in(options) and options[1] in (0, 1)
        if is_plain and example(node).is_cpu:
            node.op, node.target = "call_function", variance
            node.args, node.kwargs = (x, options[0], int(options[1]), options[2]), {}

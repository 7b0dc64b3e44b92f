"""The ops that we understand, each with its signatures and with what we rely on.

A call is one of these only if its arguments fit a signature. Nothing is assumed of any other call.
"""

import inspect
import math
from collections.abc import Callable
from enum import Enum, auto
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ... import _torch
from ...autograd.library import LAYER


class Kind(Enum):
    POINTWISE = auto()
    COPY = auto()  # the same values, perhaps in another dtype or format
    DROPOUT = auto()
    SUM = auto()
    PRODUCT = auto()
    EXTREME = auto()  # the larger or smaller of two tensors
    JOIN = auto()
    RESHAPE = auto()  # keeps the values' order
    MIX = auto()  # linear, with no negative coefficient, as slicing, padding and averaging are
    PICK = auto()  # each input reaches at most one output
    MAX_POOL = auto()
    CONV = auto()
    MATRIX = auto()
    OTHER = auto()


class Op(NamedTuple):
    name: str
    kind: Kind
    signatures: tuple[Signature, ...]
    piecewise_linear: bool = False  # and homogeneous, but for a bias or a constant term
    saturates: bool = False  # it passes some values, and replaces the others by constants
    any_format: bool = False  # it computes the same in any memory format
    fusable: bool = False  # it can be a layer of a fused run
    axes: tuple[str, ...] = ()  # the arguments that name the axes it works along
    last_axes: int = 0  # or it works along so many of the last ones
    slope: float | None = None  # a pointwise op's steepest, unless an argument sets it
    floor: float = -math.inf  # its least result
    shape_only: str | None = None  # an argument whose values it does not read
    updates: tuple[str, ...] = ()  # arguments that it writes to, though its name does not say so,
    updates_if: str = ""  # if this argument is set


OPS: dict[str, Op] = {}
SYNONYMS = {
    "absolute": "abs",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "multiply": "mul",
    "negative": "neg",
    "subtract": "sub",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "true_divide": "div",
}
# torch takes NumPy's keywords too, and its own signatures differ among themselves.
KEYWORDS = dict.fromkeys(("self", "tensor", "a", "x", "x1"), "input") | {
    "x2": "other",
    "axis": "dim",
    "keepdims": "keepdim",
    "train": "training",
}


def signature_of(form: Any) -> Signature:
    """That of an ATen overload or a Python function, under the names of `KEYWORDS`."""
    if isinstance(form, _torch.Overload):
        parameters = [
            Parameter(
                each.name,
                Parameter.KEYWORD_ONLY if each.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=each.default_value if each.has_default_value() else Parameter.empty,
            )
            for each in _torch.arguments_of_overload(form)
        ]
    else:
        parameters = list(inspect.signature(form).parameters.values())
    return Signature([each.replace(name=KEYWORDS.get(each.name, each.name)) for each in parameters])


def define(names: str, kind: Kind, *forms: str | Callable[..., Any], **traits: Any) -> None:
    """A form is the name of an ATen overload, or a function with the op's signature."""
    for name in names.split():
        signatures = (
            signature_of(getattr(getattr(torch.ops.aten, name), f) if isinstance(f, str) else f)
            for f in forms or ["default"]
        )
        OPS[name] = Op(name, kind, tuple(signatures), **traits)


def with_any_options(input: Any, *options: Any, **settings: Any) -> None:
    """The signature of ops whose further arguments, such as sizes, show in their result."""


LINEAR: dict[str, Any] = {"piecewise_linear": True}
FREE: dict[str, Any] = {"any_format": True}

define("relu abs", Kind.POINTWISE, slope=1, floor=0, **LINEAR, **FREE)
define("neg", Kind.POINTWISE, slope=1, **LINEAR, **FREE)
define("leaky_relu prelu", Kind.POINTWISE, **LINEAR, **FREE)
CLAMPS = "relu6 hardtanh clamp clamp_min clamp_max"
define(CLAMPS, Kind.POINTWISE, slope=1, saturates=True, **LINEAR, **FREE)
define("sin cos", Kind.POINTWISE, slope=1, **FREE)
define("log_sigmoid", Kind.POINTWISE, slope=1)
define("reciprocal square sqrt rsqrt exp", Kind.POINTWISE, **FREE)
define("pow", Kind.POINTWISE, "Tensor_Scalar", **FREE)
define("tanh", Kind.POINTWISE, slope=1, floor=-1, **FREE)
define("sigmoid", Kind.POINTWISE, slope=0.25, floor=0, **FREE)
define("gelu", Kind.POINTWISE, slope=1.129, **FREE)
define("silu", Kind.POINTWISE, slope=1.0999, **FREE)
define("selu", Kind.POINTWISE, slope=1.7581)
define("elu", Kind.POINTWISE, **FREE)
define("softplus log log1p", Kind.POINTWISE)
define("dropout", Kind.DROPOUT, **LINEAR)
define("dropout1d dropout2d dropout3d", Kind.DROPOUT, F.dropout2d, **LINEAR)

define("contiguous clone", Kind.COPY, with_any_options, **LINEAR)
define("to", Kind.COPY, with_any_options, shape_only="options", **LINEAR)
define("float double half bfloat16", Kind.COPY, with_any_options, **LINEAR, **FREE)
define("type_as", Kind.COPY, shape_only="other", **LINEAR)
define("detach", Kind.COPY)

define("add sub", Kind.SUM, "Tensor", **LINEAR, **FREE)
define("mul div", Kind.PRODUCT, "Tensor", **LINEAR, **FREE)  # no rounding mode fits these
define("maximum minimum", Kind.EXTREME, **LINEAR, **FREE)
define("cat", Kind.JOIN, axes=("dim",), **LINEAR, **FREE)
define("stack", Kind.JOIN)

define("view reshape flatten unflatten squeeze unsqueeze", Kind.RESHAPE, with_any_options, **LINEAR)
define("view_as reshape_as", Kind.RESHAPE, shape_only="other", **LINEAR)
define("transpose", Kind.MIX, "int", axes=("dim0", "dim1"), **LINEAR)
define("permute", Kind.MIX, "default", lambda input, *dims: None, **LINEAR)
define("getitem", Kind.MIX, lambda input, index: None, **LINEAR)
define("flip expand repeat", Kind.MIX, with_any_options)
define("expand_as", Kind.MIX, shape_only="other")
define("sum", Kind.MIX, "dim_IntList", "default", axes=("dim",), **LINEAR, **FREE)
define("mean", Kind.MIX, "dim", "default", axes=("dim",), **LINEAR, **FREE)
define("pad", Kind.MIX, **LINEAR, **FREE)
define("interpolate", Kind.MIX, F.interpolate, **LINEAR, **FREE)
define("pixel_shuffle pixel_unshuffle", Kind.MIX, last_axes=3, **LINEAR)
define("amax chunk", Kind.PICK, axes=("dim",), **LINEAR)
define("split", Kind.PICK, "Tensor", axes=("dim",), **LINEAR)

for n in (1, 2, 3):
    pooling = {"last_axes": n, "any_format": n < 3, **LINEAR}
    define(f"avg_pool{n}d adaptive_avg_pool{n}d", Kind.MIX, **pooling)
    define(f"max_pool{n}d", Kind.MAX_POOL, F.max_pool2d_with_indices, **pooling)
    define(f"adaptive_max_pool{n}d", Kind.OTHER, F.adaptive_max_pool2d_with_indices, **pooling)
    conv = {"last_axes": n + 1, **LINEAR}
    define(f"conv{n}d", Kind.CONV, fusable=True, **conv)
    transposed = torch.ops.aten.conv_transpose1d.default  # they differ only in their defaults
    define(f"conv_transpose{n}d", Kind.CONV, transposed, fusable=n < 3, **conv)
define("layer", Kind.CONV, LAYER, last_axes=3, fusable=True, **LINEAR)
define("linear", Kind.MATRIX, last_axes=1, fusable=True, **LINEAR)
define("matmul", Kind.MATRIX, last_axes=1, **LINEAR)
define("mm addmm bmm", Kind.OTHER, **LINEAR)
define("gather index_select", Kind.OTHER, axes=("dim",), **LINEAR)

STATISTICS = ("running_mean", "running_var")
define("batch_norm", Kind.OTHER, updates=STATISTICS, updates_if="training", **FREE)
define("instance_norm", Kind.OTHER, updates=STATISTICS, updates_if="use_input_stats")
define("group_norm", Kind.OTHER)
define("var", Kind.OTHER, "dim", "correction")
define("embedding", Kind.OTHER, updates=("weight",), updates_if="max_norm")
define(_torch.WEIGHT_NORM, Kind.OTHER)
define("getattr", Kind.OTHER, lambda input, name: None)
define("size", Kind.OTHER, with_any_options, shape_only="input", **FREE)
define(
    "zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full",
    Kind.OTHER,
    with_any_options,
    shape_only="input",
)

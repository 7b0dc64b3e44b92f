"""`explain`: what a critic's call fuses, and which way its R1 is taken."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch, checks
from ..autograd.engine import autocast_dtype
from ..capture.coverage import CONVS
from ..capture.graph.calls import step_of
from ..capture.recognise import is_accelerated
from ..capture.request import Break, Finding, LayerReport, fused_report, input_gradient_to_follow
from ..capture.written import written_chain
from ..nn.layers import WNConv, WNLayer
from .accelerated import unwrapped
from .copying import copied
from .survey import Product, surveyed

NOT_ACCELERATED = "it is not accelerated: call `critic = accelerate(critic)`"
LAYERS = *CONVS, nn.Linear, WNLayer
STYLEGAN_OPS = re.compile(r"torch_utils|(fused_act|upfirdn2d|conv2d_gradfix)\.py")
LAYER_NODES = re.compile(r"(Stack|Repeated|Convolution|Addmm|Mm)Backward\d?")


class Explanation(NamedTuple):
    layers: list[LayerReport]
    closed_form: bool
    reason: str
    fused_share: float  # of the forward FLOPs of convs and matrix products
    breaks: list[Break]

    def __str__(self) -> str:
        rows = [
            (name or "(top)", work, f"not fused: {why}" if why else f"fused, on {backend}")
            for name, work, why, backend in self.layers
        ]
        names, works = (max((len(row[k]) for row in rows), default=0) for k in (0, 1))
        lines = [f"{name:<{names}}  {work:<{works}}  {state}" for name, work, state in rows]
        lines.append(f"{int(100 * self.fused_share)}% of the convs' and products' FLOPs are fused.")
        lines += [f"Graph break at {file}:{line}: {why}" for file, line, why in self.breaks]
        if any(STYLEGAN_OPS.search(each.file) for each in self.breaks):
            lines.append('docs/codebases.md has a recipe, under "Functions that run only on CUDA".')
        path = (
            "the closed form, in four passes" if self.closed_form else "the general double backward"
        )
        return "\n".join([*lines, f"R1 takes {path}, because {self.reason}."])


def explain(
    critic: Callable[..., Any], x: Tensor, *args: Any, has_aux: bool = False, **kwargs: Any
) -> Explanation:
    """Takes what `scores_and_r1` takes, and runs copies of the modules. Print the result."""
    if not callable(critic):
        raise TypeError(f"critic must be a module or a function, not {type(critic).__name__}")
    checks.batch("x", x)
    findings: list[tuple[nn.Module, Finding]] = []
    with (
        torch.random.fork_rng([x.device] if x.is_cuda else []),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        roots = []
        if isinstance(owner := getattr(critic, "__self__", None), nn.Module):  # a method
            roots = [copied(owner)]
            critic = getattr(roots[0], critic.__name__)
        elif isinstance(critic, nn.Module):
            critic = unwrapped(critic)

        def call() -> Any:
            return critic(x.detach().clone().requires_grad_().clone(), *args, **kwargs)

        with surveyed(call) as survey, input_gradient_to_follow(findings):
            if not args and not kwargs and written_chain(critic, x):
                closed_form = True
            else:
                closed_form = is_in_closed_form(call()[0] if has_aux else call(), len(x))
            roots = roots or list(survey.own_states)
            names, dtype = module_names(roots), autocast_dtype(x) or x.dtype
            layers = matched(survey.products, findings, names, unreported(roots, findings), dtype)
            # A line may stop each of the captures around it. The innermost knows best why.
            breaks = list(
                {each[:2]: each for _, found in findings for each in found.breaks}.values()
            )
            closed_form &= not breaks
            reason = why_this_path(closed_form, roots, findings)

    flop = [product.flop for product in survey.products]
    fused = sum(each for each, layer in zip(flop, layers, strict=True) if not layer.why_not_fused)
    # A layer may be called twice.
    pairs = enumerate(zip(survey.products, layers, strict=True))
    rows = {each.module if isinstance(each.module, LAYERS) else k: row for k, (each, row) in pairs}
    return Explanation(list(rows.values()), closed_form, reason, fused / max(1, sum(flop)), breaks)


def module_names(roots: Sequence[nn.Module]) -> dict[nn.Module | None, str]:
    return {
        module: name
        for root in roots
        for name, module in root.named_modules(prefix=type(root).__name__ * (len(roots) > 1))
    }


def is_in_closed_form(returned: Any, batch: int) -> bool:
    """Read from the autograd graph: no layer lies between the scores and a closed form."""
    tensors = [each for each in _torch.tree_leaves(returned) if isinstance(each, Tensor)]
    scores = [each for each in tensors if each.numel() == batch and each.requires_grad] or tensors
    found, seen, waiting = False, set[Any](), [each.grad_fn for each in scores[:1]]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        below = [each for each, _ in node.next_functions]
        if node.name() == "LinearisedBackward":
            found, below = True, below[1:2]  # its input
        elif LAYER_NODES.fullmatch(node.name()):
            return False
        waiting += below
    return found


def unreported(roots: Collection[nn.Module], findings: Sequence[tuple[nn.Module, Finding]]) -> str:
    """Why a layer is not fused, where no graph has said."""
    if any(finding.breaks for _, finding in findings):
        return "it runs as it is, at a graph break"
    if findings or any(is_accelerated(module) for root in roots for module in root.modules()):
        return "it ran as it is"
    return NOT_ACCELERATED


def why_this_path(
    closed_form: bool, roots: Collection[nn.Module], findings: Sequence[tuple[nn.Module, Finding]]
) -> str:
    if reasons := [found.reason for _, found in findings if found.closed_form == closed_form]:
        return reasons[0]
    if findings:
        return "some layers lie outside the part in which the closed form holds"
    return "none of its layers ran fused" if any(map(is_accelerated, roots)) else NOT_ACCELERATED


def matched(
    products: Sequence[Product],
    findings: Sequence[tuple[nn.Module, Finding]],
    names: dict[nn.Module | None, str],
    why_not: str,
    dtype: torch.dtype,
) -> list[LayerReport]:
    """A row for each of eager's products: the fused run's report on it, if there is one."""

    def key(name: str, is_conv: bool, flop: int) -> tuple[list[str], bool, int]:
        return re.findall(r"\w+", name), is_conv, flop

    reports = [
        (key(f"{names.get(module, '')}.{layer.name}", "conv" in layer.work, 2 * work), layer)
        for module, finding in findings
        for layer, work in zip(finding.layers, finding.multiply_adds, strict=True)
    ]
    rows: dict[int, LayerReport] = {}
    # A piece of a function that was cut at a break may not know its module's name, and a graph
    # knows only the sizes at which it was captured.
    for part in (slice(0, 3), slice(1, 3), slice(0, 2), slice(1, 2)):
        for k, (module, is_conv, _, flop) in enumerate(products):
            wanted = key(names.get(module, ""), is_conv, flop)[part]
            found = next((each for each in reports if each[0][part] == wanted), None)
            if found and k not in rows and not (part.start and isinstance(module, WNLayer)):
                reports.remove(found)
                rows[k] = found[1]
    return [
        (rows.get(k) or by_itself(product, why_not, dtype))._replace(
            name=names.get(product.module, "")
        )
        for k, product in enumerate(products)
    ]


def by_itself(product: Product, why_not: str, dtype: torch.dtype) -> LayerReport:
    if not isinstance(module := product.module, WNLayer):
        return LayerReport("", product.work, why_not)
    v, ones = module.weight_v, (1,) * (module.weight_v.ndim - 2)
    groups = module.groups if isinstance(module, WNConv) else 1
    # All that the choice of a back end looks at.
    stride = module.stride if v.ndim == 5 else ones
    options = stride, ones, ones, groups, *[ones] * getattr(module, "transposed", False)
    step = step_of(v, options, module.negative_slope, True, module.bias is not None)
    return fused_report("", v.device, dtype, step, v.ndim)

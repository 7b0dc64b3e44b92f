"""`explain`: what a critic's call fuses, and which way its R1 is taken."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import checks
from ..autograd.engine import autocast_dtype
from ..nn.layers import WNConv, WNLayer
from ..specs import Layer
from .accelerated import unwrapped
from .copying import copied
from .graph.calls import geometry_of
from .recognise import is_accelerated
from .request import Finding, LayerReport, fused_report, input_gradient_to_follow
from .runs import whole_critic
from .sequential import report_chain

NOT_ACCELERATED = "it is not accelerated: call `critic = accelerate(critic)`"


class Explanation(NamedTuple):
    layers: list[LayerReport]
    closed_form: bool
    reason: str

    def __str__(self) -> str:
        rows = [
            (name or "(top)", work, f"not fused: {why}" if why else f"fused, on {backend}")
            for name, work, why, backend in self.layers
        ]
        names, works = (max((len(row[k]) for row in rows), default=0) for k in (0, 1))
        lines = [f"{name:<{names}}  {work:<{works}}  {state}" for name, work, state in rows]
        path = (
            "the closed form, in four passes" if self.closed_form else "the general double backward"
        )
        return "\n".join([*lines, f"R1 takes {path}, because {self.reason}."])


def explain(critic: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Explanation:
    """Runs a copy of `critic` on `x` and any further arguments. Print the result."""
    if not isinstance(critic, nn.Module):
        raise TypeError(f"critic must be an nn.Module, not {type(critic).__name__}")
    checks.batch("x", x)
    with torch.inference_mode(False):
        model, x = copied(unwrapped(critic)), x.clone()
    findings: list[tuple[nn.Module, Finding]] = []
    with (
        torch.random.fork_rng([x.device] if x.is_cuda else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        input_gradient_to_follow(findings),
    ):
        if not args and not kwargs and (run := whole_critic(model, x)):
            report_chain(model, run, x)
        else:
            model(x.detach().requires_grad_().clone(), *args, **kwargs)

    names = {module: name for name, module in model.named_modules()}
    layers = [
        layer._replace(name=".".join(filter(None, (names[module], layer.name))))
        for module, finding in findings
        for layer in finding.layers
    ]
    reason = findings[0][1].reason if findings else NOT_ACCELERATED
    if not findings and is_accelerated(model):
        reason = "none of its layers ran fused"
    closed_form = False
    broken = {module for module, finding in findings if finding.breaks}
    for module, finding in findings:
        if finding.closed_form and module not in broken:
            where = "" if module is model else f"in {names[module]}, "
            closed_form, reason = True, where + finding.reason
    failures = [finding.reason for _, finding in findings if not finding.layers]
    why = failures[0] if failures else "it ran as it is" if findings else reason
    layers += others(model, {layer.name for layer in layers}, why, autocast_dtype(x) or x.dtype)
    return Explanation(layers, closed_form, reason)


def others(model: nn.Module, reported: set[str], why: str, dtype: torch.dtype) -> list[LayerReport]:
    """The layers that no fused run took."""
    reports = []
    for name, module in model.named_modules():
        if name not in reported and isinstance(module, WNLayer):
            v, ones = module.weight_v, (1,) * (module.weight_v.ndim - 2)
            groups = module.groups if isinstance(module, WNConv) else 1
            shape = geometry_of(v, (ones, ones, ones, groups))  # all that the choice looks at
            layer = Layer(shape, module.negative_slope, v, module.weight_g, module.bias)
            reports.append(fused_report(name, layer, dtype))
        elif name not in reported and isinstance(module, nn.modules.conv._ConvNd | nn.Linear):
            reports.append(LayerReport(name, type(module).__name__, why))
    return reports

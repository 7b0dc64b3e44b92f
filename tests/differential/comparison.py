"""Compares a critic with its eager twin: values, R1, gradients and buffers."""

import copy
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import dudley_fast as df

from ..support import cases, plain

TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-10}


def weighted_sum(values):
    weights = torch.linspace(-1.3, 2.1, values.numel(), dtype=values.dtype, device=values.device)
    return (values.flatten() * weights).sum()


def first_order(critic, x, library):
    y = critic(x)
    return {"output": y}, weighted_sum(y)


def with_r1(critic, x, library, hidden=False, weight=1):
    scores, r1 = library.scores_and_r1((lambda x: critic(x)) if hidden else critic, x)
    penalty = weighted_sum(r1)
    return {"output": scores, "r1": r1}, weighted_sum(scores) + penalty if weight else penalty


def with_a_root(critic, x, library):
    """The loss's gradient is not finite at a score of 0, which a last ReLU must hide."""
    scores, r1 = library.scores_and_r1(critic, x)
    return {"output": scores, "r1": r1}, weighted_sum(scores.abs().sqrt()) + weighted_sum(r1)


def dudley_loss(critic, x, library):
    fake = x.detach().flip(-1) / 2
    if library is plain:
        loss = plain.critic_loss(critic, x, fake)
    else:
        loss = df.DudleyLoss().to(x.device).critic(critic, x, fake).loss
    return {"output": loss}, loss


# Each gives its results and a loss. `library` is dudley_fast, or `plain` for the twin.
USES = {
    "first order": first_order,
    "scores_and_r1": with_r1,
    "scores_and_r1 of a function": partial(with_r1, hidden=True),
    "R1 alone": partial(with_r1, weight=0),
    "a double backward by hand": lambda critic, x, library: with_r1(critic, x, plain),
    "a root of the scores": with_a_root,
    "DudleyLoss": dudley_loss,
}


def outcome(critic, state, x, use, library, nodes=None):
    critic.load_state_dict(state)
    torch.manual_seed(1)
    x = x.detach().clone().requires_grad_(x.requires_grad)
    leaves = {name: t for name, t in [("x", x), *critic.named_parameters()] if t.requires_grad}
    results, loss = USES[use](critic, x, library)
    if nodes is not None:
        nodes.update(cases.graph_nodes(loss))
    # R1 may be a constant, if layers are frozen.
    grads = plain.grads(loss.requires_grad_(), leaves.values())
    results |= {f"d/d {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    results |= dict(critic.named_buffers())
    return {
        name: value.detach().to("cpu", torch.float64, copy=True) for name, value in results.items()
    }


def largest(values):
    return float(values.nan_to_num(0, 0, 0).abs().max())


def errors(results, truths):
    """Each result's largest error, as a share of its size. What eager has finite must be finite."""
    # A gradient that cancels to zero keeps the rounding of its terms.
    grads = [truth for name, truth in truths.items() if name.startswith("d/d")]
    floor = max(map(largest, grads), default=0) / 100
    found, sound = {}, truths["output"].isfinite().all()
    for name, truth in truths.items():
        value, finite = results[name], truth.isfinite()
        assert value.shape == truth.shape, name
        # How far a NaN spreads within a gradient depends on the order of the work.
        if name == "d/d x":
            finite = finite.flatten(1).all(1)
        elif name.startswith("d/d"):
            finite = finite.all() & sound
        if not value[finite].isfinite().all() or (
            name == "output" and value[~finite].isfinite().any()
        ):
            found[name] = torch.inf
        elif finite.any():
            size = largest(truth) + (floor if name.startswith("d/d") else 0)
            found[name] = largest((value - truth)[finite]) / (size + 1e-30)
    return found


class ConvsChannelsLast(TorchFunctionMode):
    """torch's convs on BLAS, as for float64 or one small image, break ties by the memory format."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(x):
            return x.clone(memory_format=torch.channels_last) if x.ndim == 4 else x

        y = function(*args, **kwargs or {})
        if function is not torch.conv2d:
            return y
        args, kwargs = tree_map_only(torch.Tensor, moved, (args, kwargs or {}))
        return torch.empty_like(y).copy_(function(*args, **kwargs))


class Pair:
    """A critic and its twin, which start every call from the same state."""

    def __init__(self, fast, twin, dtype, device="cpu"):
        self.fast, self.twin, self.device = fast.to(device, dtype), twin.to(device, dtype), device
        self.state, self.dtype = copy.deepcopy(twin.state_dict()), dtype
        self.nodes = set()  # the autograd nodes that have been behind our losses

    def jittered(self, seed):
        """Other roundings of the same weights. Exact ties and zeros remain."""
        dice, state = torch.Generator().manual_seed(seed), dict(self.state)
        for name, weight in self.twin.named_parameters():
            noise = torch.randn(weight.shape, generator=dice).to(weight)
            state[name] = state[name] * (1 + 16 * torch.finfo(self.dtype).eps * noise)
        return state

    def faults(self, x, use, backends):
        """For each back end, the errors that neither the tolerance nor eager's own spread allows.

        None where it took the latter: a value lies within rounding of a kink, or terms cancel.
        """
        x = x.to(self.device, self.dtype)
        truths = outcome(self.twin, self.state, x, use, plain)
        # Where a finite score gets a gradient that is not, eager has NaN in the layers after a
        # ReLU that is off, and the closed form in those before it too. Only values are compared.
        if (USES[use] is dudley_loss and not truths["output"].isfinite()) or (
            USES[use] is with_a_root and not all(each.isfinite().all() for each in truths.values())
        ):
            truths = {name: each for name, each in truths.items() if not name.startswith("d/d")}

        @cache
        def spread(seed):
            with ConvsChannelsLast() if seed % 2 else nullcontext():
                return errors(outcome(self.twin, self.jittered(seed), x, use, plain), truths)

        def past_the_spread(faults):
            for seed in range(16):
                faults = {name: e for name, e in faults.items() if e > 4 * spread(seed)[name]}
                if not faults:
                    return None
            return faults

        for backend in backends:
            with df.use_backend(backend):
                found = errors(outcome(self.fast, self.state, x, use, df, self.nodes), truths)
            faults = {name: e for name, e in found.items() if e > TOLERANCES[self.dtype]}
            yield backend, faults and past_the_spread(faults)

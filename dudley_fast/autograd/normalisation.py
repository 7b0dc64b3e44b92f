"""A normalisation with its activation as one Function, whose gradient is a Function too.

Means run over a set (see `Sets`), and sums over a channel. With r = 1 / sqrt(variance + eps),
n = r (x - mean x), the activation's derivative m, d = m dy and p = weight d:

    backward   dx = r P(p), where P(v) = v - mean v - n mean(v n)
               d_weight = sum(d n), d_bias = sum d
    tangent    for a gradient u of dx, with t = P(u), a = mean(p n) and b = mean(u n):
               d_dy = m weight r t, d_weight = sum(d r t)
               d_x = -r^2 (n (mean(p u) - mean p mean u - a b) + b P(p) + a t)

So each needs only a few sums by channel, and one more sweep. With frozen statistics, P(v) = v and
d_x = 0. All other derivatives are those of `reference.normalised`.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch, reference
from ..backends import Backend
from ..binding import Binding, Saved, in_plain_copy
from ..layout import as_images, channels_last, from_images, is_channels_last, laid_out, looks_planar
from ..specs import Epilogue, Normalisation, Normalised, Result
from .engine import Grads, checked_grads, differentiate_again, will_use, without_autocast
from .norm_sums import Offer
from .saved import bound_backward, changed_parameter, keep, opened, recalled_with_extras, versions


def kept_images(saved: tuple[Normalised, float | None]) -> Normalised:
    return saved[0]._replace(x=as_images(saved[0].x))


class NormPasses:
    """Called, it is the forward pass: on x, and those of a `Normalisation`'s tensors that exist.

    A conv's sums of x may follow them.
    """

    def __init__(
        self, backend: Backend, x: Tensor, norm: Normalisation, ending: Epilogue, records: bool
    ) -> None:
        self.backend, self.step, self.records = backend, norm.step, records
        self.ending = ending._replace(slope=norm.step.slope, keep_mask=records)
        self.present = [each is not None for each in norm[1:]]
        self.affine = self.present[:2]
        self.dtype = next((each.dtype for each in norm[1:3] if each is not None), None)
        self.form = x.ndim, x.shape[2] if x.ndim == 5 else 1
        self.planar_input = x.ndim > 2 and looks_planar(as_images(x))
        is_plain_batch = not (self.step.by_sample or self.step.frozen)
        # A checkpoint gives each saved tensor back only once.
        is_private = not ending.written and _torch.saving_hooks() is None
        self.takes_sums = (
            backend.waits_on_launches
            and is_plain_batch
            and is_private
            and is_channels_last(as_images(x))
        )

    def norm(self, *tensors: Tensor) -> Normalisation:
        given = iter(tensors)
        return Normalisation(self.step, *(next(given, None) if it else None for it in self.present))

    def returned(self, images: Tensor) -> Tensor:
        # Detached, because autograd forbids writing to a view that a Function made.
        return from_images(images, *self.form).detach()

    def like_input(self, images: Tensor) -> Tensor:
        return self.returned(laid_out(images, self.planar_input))

    def __call__(self, x: Tensor, *tensors: Tensor) -> tuple[Any, list[Any]]:
        sums = tensors[-1] if len(tensors) > sum(self.present) else None
        source, norm = Result(as_images(x), moments=sums), self.norm(*tensors)
        y, (_, mask, statistics) = self.backend.normalise(source, norm, self.ending)
        return self.returned(y), [
            (Normalised(x, mask, statistics), self.step.slope)
        ] if self.records else []

    def backward(
        self, learns: bool, records: bool, _: int, grads: Sequence[Tensor], sums: Any, saved: Any
    ) -> tuple[Any, list[Any]]:
        dy, kept = channels_last(as_images(grads[0])), kept_images(saved)
        dtype, summed = self.dtype if learns else None, Result(dy, None, *sums)
        dx, *d_affine = self.backend.normalise_backward(summed, kept, self.step, dtype)
        return (self.like_input(dx), *compress(d_affine, self.affine)), [dy] if records else []

    def tangent(
        self, learns: bool, grads: Sequence[Tensor], _: Any, saved: Any, dy: Tensor
    ) -> tuple[Any, list[Any]]:
        u, kept = as_images(grads[0]), kept_images(saved)
        dtype = self.dtype if learns else None
        d_dy, d_x, d_weight, zeros = self.backend.normalise_tangent(u, dy, kept, self.step, dtype)
        # What moves only the mask gets zeros in eager, which optimisers and DDP tell from None.
        gates = self.step.slope is not None
        d_affine = compress((d_weight, zeros if gates else None), self.affine)
        source = self.like_input(d_x) if gates or not self.step.frozen else None
        return (self.returned(laid_out(d_dy, self.ending.planar)), source, *d_affine), []


class Unsaved:
    """The bias and any frozen statistics. Only the plain twin reads them again."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.versions = tensors, versions(tensors)

    def unchanged(self) -> list[Tensor]:
        if versions(self.tensors) != self.versions:
            raise changed_parameter()
        return list(self.tensors)


def wanted_among(edges: Sequence[Any], images: int) -> list[bool]:
    """The weight and the bias follow the `images`. They share one answer, since a yes is slow."""
    learns = any(map(will_use, edges[images:]))
    return [*map(will_use, edges[:images]), *[learns and bool(to) for to, _ in edges[images:]]]


def plain_twin(ctx: Any, saved: Saved, weight: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
    """The forward pass in PyTorch's own ops, and its operands with their history."""
    passes, tensors = ctx.passes, [*weight, *ctx.unsaved.unchanged()]
    count = sum(passes.affine)

    def twin(x: Tensor, *affine: Tensor) -> list[Tensor]:
        norm = passes.norm(*map(in_plain_copy, (*affine, *tensors[count:])))
        return [reference.normalised(x, norm)]

    return twin, [opened(saved.first(1))[0][0].x, *tensors[:count]]


class Normalise(Function):
    @staticmethod
    @without_autocast
    def forward(
        ctx: Any, binding: Binding, running: Sequence[Tensor], x: Tensor, *affine: Tensor
    ) -> Any:
        y, saved = binding.run(x, *affine, *running)
        if (passes := binding.work).records:
            weights = int(passes.affine[0])
            frozen = running if passes.step.frozen else ()
            ctx.passes, ctx.unsaved = passes, Unsaved((*affine[weights:], *frozen))
            keep(ctx, Saved(saved.layouts, saved.tensors + affine[:weights]))
            ctx.dudley_fast_offer = Offer() if passes.takes_sums else None
        return y

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        passes, wanted = ctx.passes, wanted_among(ctx.next_functions, 1)
        if grads[0] is None or not any(wanted):
            return (None,) * (2 + len(wanted))
        (saved, weight), records = recalled_with_extras(ctx), torch.is_grad_enabled()
        sums = offer.take(grads[0]) if (offer := ctx.dudley_fast_offer) else []
        options = passes, any(wanted[1:]), records, len(sums)
        if not records:
            outcome = bound_backward(ctx, NormPasses.backward, options, grads, saved, sums)
        else:
            with torch.no_grad():
                outcome = bound_backward(ctx, NormPasses.backward, options, grads, saved, sums)
        if outcome is None:
            twin, operands = plain_twin(ctx, saved, weight)
            seeds, _ = checked_grads(ctx, grads)
            return None, None, *differentiate_again(twin, operands, wanted, seeds)
        results, dy = outcome
        if records:
            bias = ctx.unsaved.tensors[: passes.affine[1]]
            computed = ctx, wanted, saved.joined(dy), results
            results = apply_gradient(computed, grads[0], saved.tensors[0], *weight, *bias)
        return None, None, *results


class NormGradient(Function):
    @staticmethod
    def forward(ctx: Any, computed: Any, dy: Tensor, x: Tensor, *affine: Tensor) -> Grads:
        source, ctx.taken, saved, results = computed
        ctx.passes, ctx.unsaved = source.passes, source.unsaved
        keep(ctx, Saved(saved.layouts, (*saved.tensors, dy, *affine[: ctx.passes.affine[0]])))
        return tuple(
            [each if is_taken else None for each, is_taken in zip(results, ctx.taken, strict=True)]
        )

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        wanted, given = wanted_among(ctx.next_functions, 2), [g is not None for g in grads]
        if not (any(given) and any(wanted)):
            return (None,) * (1 + len(wanted))
        saved, (dy, *weight) = recalled_with_extras(ctx)
        if not (torch.is_grad_enabled() or any(given[1:])):
            options = ctx.passes, any(wanted[2:])
            if outcome := bound_backward(ctx, NormPasses.tangent, options, grads, saved):
                return None, *outcome[0]
        twin, operands = plain_twin(ctx, saved, weight)

        def gradient(dy: Tensor, *operands: Tensor) -> Sequence[Tensor]:
            sources = list(compress(operands, given))
            return torch.autograd.grad(twin(*operands), sources, dy, create_graph=True)

        seeds = list(compress(checked_grads(ctx, grads)[0], given))
        return None, *differentiate_again(gradient, [in_plain_copy(dy), *operands], wanted, seeds)


apply_normalise, apply_gradient = map(_torch.direct_apply, (Normalise, NormGradient))

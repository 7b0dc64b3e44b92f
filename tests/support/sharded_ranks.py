"""Run by two processes: each checks its gradients under `fully_shard` against plain PyTorch."""

import sys
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.parametrizations import weight_norm

import dudley_fast as df
from dudley_fast.convert.copying import copied

from . import cases, critics, plain


def own_layers():
    conv = df.WNConv2d(3, 16, 3, negative_slope=0.2)
    return nn.Sequential(conv, nn.Flatten(), df.WNLinear(576, 2), nn.Tanh())


def chain(wrap):
    conv, head = wrap(nn.Conv2d(3, 16, 3)), wrap(nn.Linear(576, 1))
    return nn.Sequential(conv, nn.LeakyReLU(0.2), nn.Flatten(), head)


# Each critic, and whether it is accelerated.
CRITICS = {
    "own layers": (own_layers, False),
    "own layers, accelerated": (own_layers, True),
    "normalised chain": (lambda: chain(weight_norm), True),
    "plain chain": (lambda: chain(lambda layer: layer), True),
    "residual": (lambda: critics.Around(lambda m, x: x + m.conv(x).relu()), True),
    "smooth": (lambda: critics.Around(lambda m, x: m.conv(x).tanh()), True),
}
LOSSES = {
    "both": lambda critic, x, scores, r1: scores.mean() + r1.mean(),
    "R1 alone": lambda critic, x, scores, r1: r1.mean(),
    "with fakes": lambda critic, x, scores, r1: scores.mean() + r1.mean() - critic(-x).sin().mean(),
}


def check(name, by_layer, mesh):
    torch.manual_seed(0)
    build, accelerated = CRITICS[name]
    model = cases.shaken(build())
    twin = plain.twin(model) if build is own_layers else copied(model)
    if accelerated:
        df.accelerate(model)
    layers = [child for child in model.children() if by_layer and list(child.parameters())]
    for part in (*layers, model):
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    for loss in LOSSES.values():
        x = torch.randn(4, 3, 8, 8)
        share = x.chunk(2)[dist.get_rank()]
        loss(model, share, *df.scores_and_r1(model, share)).backward()
        truths = plain.grads(loss(twin, x, *plain.scores_and_r1(twin, x)), twin.parameters())
        grads = [
            torch.zeros(p.shape) if p.grad is None else p.grad.full_tensor()
            for p in model.parameters()
        ]
        plain.assert_close(grads, truths, tolerance=1e-4)
        model.zero_grad()


def check_released_as_by_zero_3():
    """DeepSpeed empties a layer's parameters after its first backward pass, and for good."""
    model, x = cases.shaken(own_layers()), torch.randn(4, 3, 8, 8)
    twin = plain.twin(model)
    truths = plain.grads(sum(map(torch.mean, plain.scores_and_r1(twin, x))), twin.parameters())
    for k, parameter in enumerate(model.parameters()):
        parameter.ds_id = k
        parameter.all_gather = partial(setattr, parameter, "data", parameter.data)
    loss = sum(map(torch.mean, df.scores_and_r1(model, x)))
    for parameter in model.parameters():
        parameter.data = torch.empty(0)
    loss.backward()
    plain.assert_close([parameter.grad for parameter in model.parameters()], truths, 1e-4)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for name in CRITICS:
        check(name, False, mesh)
    # Sharded by itself, a stock layer without weight norm has no double backward in eager either.
    for name in ("own layers", "own layers, accelerated", "normalised chain"):
        check(name, True, mesh)
    check_released_as_by_zero_3()
    dist.destroy_process_group()

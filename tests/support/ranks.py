"""Run by two processes: each checks its DDP gradients against one process on the joined batch."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dudley_fast as df
from bench.families import ResidualCritic
from dudley_fast.convert.copying import copied

from . import cases, critics, plain

CRITICS = {
    "chain": (cases.tiny_critic, 8, True),
    "residual, with buffers": (lambda: ResidualCritic(16), 32, True),
    "smooth": (lambda: critics.Around(lambda m, x: m.conv(x).tanh()), 8, False),
}


def check(model, twin):
    def grads(model):
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]

    plain.assert_close(grads(model), grads(twin))
    model.zero_grad()
    twin.zero_grad()


def check_critic(name, rank, **options):
    torch.manual_seed(0)
    build, side, closed_form = CRITICS[name]
    model = build().double()
    twin = plain.twin(model) if name == "chain" else copied(model)
    critic = DistributedDataParallel(df.accelerate(model), **options)
    real, fake = torch.randn(2, 6, 3, side, side, dtype=torch.float64)
    half, uneven = slice(3 * rank, 3 * rank + 3), (slice(0, 2), slice(2, 6))[rank]

    for settings in ({}, {"bound": "softplus"}, {"bound": "tanh", "norm": "l2"}, {"bound": None}):
        terms = df.DudleyLoss(**settings).critic(critic, real[uneven], fake[uneven])
        scores, r1 = plain.scores_and_r1(twin, real)
        truths = plain.head(scores, twin(fake), r1, **settings)
        plain.assert_close(terms, truths)
        terms.loss.backward()
        truths[0].backward()
        check(model, twin)

    for _ in range(2):  # R1 alone. A second step would find DDP still waiting for the first.
        _, r1 = df.scores_and_r1(critic, real[half])
        assert ("LinearisedGradient" in cases.graph_nodes(r1)) == closed_form
        r1.mean().backward()
        plain.scores_and_r1(twin, real)[1].mean().backward()
        check(model, twin)

    objective = df.DudleyLoss()
    with critic.no_sync():
        objective.critic(critic, real[half], fake[half]).loss.backward()
    objective.critic(critic, fake[half], real[half]).loss.backward()
    (plain.critic_loss(twin, real, fake) + plain.critic_loss(twin, fake, real)).backward()
    check(model, twin)

    generator = DistributedDataParallel(nn.Conv2d(3, 3, 1).double())
    generator_twin = copied(generator.module)
    for _ in range(2):
        loss = objective.generator(critic, generator(fake[half]))
        loss.backward(inputs=list(generator.parameters()))
        (-twin(generator_twin(fake)).mean()).backward()
        check(generator, generator_twin)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    for name in CRITICS:
        check_critic(name, rank)
        check_critic(name, rank, find_unused_parameters=True, bucket_cap_mb=1e-3)
    dist.destroy_process_group()

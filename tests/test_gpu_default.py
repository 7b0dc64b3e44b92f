"""The default back end at the paper's full size, on a real GPU."""

import pytest
import torch

import dudley_fast as df
from dudley_fast.backends import backend_for
from dudley_fast.train import Trainer

from .support import cases, plain

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.filterwarnings("error:dudley_fast"),
]


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_critic_step_is_within_twice_pytorchs_error(backend, dtype):
    def flat_grads(loss, model):
        return torch.cat([grad.flatten() for grad in plain.grads(loss, model.parameters())])

    errors = []
    for _ in range(3):
        critic = cases.shaken(df.models.dudley_critic()).to("cuda", dtype)
        real, fake = torch.randn(2, 64, 3, 64, 64, device="cuda", dtype=dtype)
        exact, stock = plain.twin(critic, torch.float64), plain.stock_twin(critic)
        truth = flat_grads(plain.critic_loss(exact, real.double(), fake.double()), exact)
        with df.use_backend(backend):
            assert backend_for(real).runs_kernels
            ours = df.DudleyLoss().critic(critic, real, fake).loss
        pairs = (ours, critic), (plain.critic_loss(stock, real, fake), stock)
        errors.append([[plain.error(flat_grads(*pair), truth)] for pair in pairs])
    plain.assert_within_twice(*zip(*errors, strict=True))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_the_trainer_captures_its_iteration_and_never_syncs(autocast):
    networks = df.models.dudley_generator().cuda(), df.models.dudley_critic().cuda()
    trainer = Trainer(*networks, autocast=autocast)
    images = torch.randint(256, (64, 3, 64, 64), dtype=torch.uint8, device="cuda")
    gaps = [trainer.step(images).gap.item() for _ in range(8)]
    assert len(set(gaps)) == 8
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = trainer.iteration(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert terms.loss.isfinite()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_tensors_off_the_current_device():
    critic, x = cases.tiny_critic().to("cuda:1"), torch.randn(4, 3, 8, 8, device="cuda:1")
    truths = plain.scores_and_r1(plain.twin(critic, torch.float64), x.double())
    plain.assert_close(df.scores_and_r1(critic, x), truths, tolerance=5e-2)
    assert torch.cuda.current_device() == 0

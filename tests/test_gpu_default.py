"""The default back end: at the paper's full size on a GPU, and in small on its stand-in."""

import pytest
import torch

import dudley_fast as df
from dudley_fast.backends import backend_for
from dudley_fast.train import Recipe, Trainer

from .support import cases, plain

pytestmark = pytest.mark.filterwarnings("error:dudley_fast")


def networks_and_shape(full_size):
    """A generator, its latent size, a critic, and the shape of a batch."""
    if full_size:
        networks = df.models.dudley_generator(), cases.shaken(df.models.dudley_critic())
        return networks[0].cuda(), 100, networks[1].cuda(), (64, 3, 64, 64)
    return cases.tiny_generator().cuda(), 5, cases.tiny_critic().cuda(), (4, 3, 8, 8)


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_critic_step_is_within_twice_pytorchs_error(backend, dtype, gpu, precision):
    def flat_grads(loss, model):
        return torch.cat([grad.flatten() for grad in plain.grads(loss, model.parameters())])

    precision("tf32" if gpu else "ieee")  # a CPU has no TF32 to compare with
    errors = []
    for _ in range(3):
        _, _, critic, shape = networks_and_shape(gpu)
        critic.to(dtype)
        real, fake = torch.randn(2, *shape, device="cuda", dtype=dtype)
        exact, stock = plain.twin(critic, torch.float64), plain.stock_twin(critic)
        truth = flat_grads(plain.critic_loss(exact, real.double(), fake.double()), exact)
        with df.use_backend(backend):
            assert backend_for(real).waits_on_launches
            ours = df.DudleyLoss().critic(critic, real, fake).loss
        pairs = (ours, critic), (plain.critic_loss(stock, real, fake), stock)
        errors.append([[plain.error(flat_grads(*pair), truth)] for pair in pairs])
    plain.assert_within_twice(*zip(*errors, strict=True))


@pytest.mark.parametrize("name", ["fp32", "bf16"])
def test_the_trainer_captures_its_iteration_and_never_syncs(name, gpu):
    generator, latent_size, critic, shape = networks_and_shape(gpu)
    trainer = Trainer(generator, critic, Recipe(precision=name), latent_size=latent_size)
    images = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
    gaps = [trainer.step(images).gap.item() for _ in range(6)]
    assert len(set(gaps)) == 6
    assert next(iter(trainer.run_iteration.recordings.values())).graph is not None
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = trainer.iteration(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert terms.loss.isfinite()


def test_tensors_off_the_current_device(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    critic, x = cases.tiny_critic().to("cuda:1"), torch.randn(4, 3, 8, 8, device="cuda:1")
    truths = plain.scores_and_r1(plain.twin(critic, torch.float64), x.double())
    plain.assert_close(df.scores_and_r1(critic, x), truths, tolerance=5e-2)
    assert torch.cuda.current_device() == 0

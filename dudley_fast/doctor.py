"""`dudley-fast doctor`: versions, which back ends work, whether they are right, and how fast."""

import copy
import platform
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn

from . import DudleyLoss, WNConv2d, __version__, benchmark, models, reference, use_backend
from .backends.choice import NAMES, why_not
from .backends.cpu.backend import chosen_build
from .specs import Objective

# Of the whole gradient, against float64. Rounding flips a few activations, which dominates; a
# wrong kernel is off by about 1. float32's limit allows for TF32.
ERROR_LIMITS = {torch.float32: 0.05, torch.bfloat16: 0.15}


def versions() -> dict[str, str]:
    triton = next(iter(metadata.distributions(name="triton")), None)
    return {
        "dudley_fast": __version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "Triton": triton.version if triton else "none",
        "CUDA": torch.version.cuda or "none",
        "cuDNN": str(torch.backends.cudnn.version() or "none"),
    }


def on_stock_ops(layers: Any, x: Tensor) -> Tensor:
    for layer in layers:
        weight = reference.weight_norm(layer.weight_v, layer.weight_g)
        x = torch.conv2d(x, weight, layer.bias, layer.stride, layer.padding)
        x = reference.activated(x, layer.negative_slope)
    return x


def flat_grads(loss: Tensor, critic: nn.Module) -> Tensor:
    grads = torch.autograd.grad(loss, list(critic.parameters()))
    return torch.cat([grad.flatten() for grad in grads]).cpu().double()


def gradient_error(backend: str, device: torch.device, dtype: torch.dtype) -> float:
    """A small critic step with R1 on `backend`, against plain PyTorch in float64."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        critic = nn.Sequential(
            WNConv2d(3, 16, 4, 2, 1, negative_slope=0.2),
            WNConv2d(16, 32, 4, 2, 1, negative_slope=0.2),
            WNConv2d(32, 1, 4),
        ).to(dtype)
        real, fake = torch.randn(2, 4, 3, 16, 16).to(dtype)

    exact = copy.deepcopy(critic).double()
    scores, r1 = reference.scores_and_r1(lambda x: on_stock_ops(exact, x), real.double())
    fake_scores = on_stock_ops(exact, fake.double())
    terms = reference.critic_loss(
        scores, fake_scores, r1, 1.0, Objective("linear", 0.5, 1, 1, "rms")
    )
    truth = flat_grads(terms.loss, exact)

    with use_backend(backend):
        terms = DudleyLoss().critic(critic.to(device), real.to(device), fake.to(device))
    return float((flat_grads(terms.loss, critic) - truth).norm() / truth.norm())


def examine(backend: str, device: torch.device) -> tuple[bool, str]:
    """Whether all is well, which includes a back end that declines, and one line about it."""
    if reason := why_not(backend, device, torch.float32):
        return True, f"unavailable: {reason}"
    try:
        dtypes = [dtype for dtype in ERROR_LIMITS if not why_not(backend, device, dtype)]
        errors = {dtype: gradient_error(backend, device, dtype) for dtype in dtypes}
    except Exception as error:  # whatever went wrong is the finding
        return False, f"FAILED: {error!r}"
    healthy = all(error < ERROR_LIMITS[dtype] for dtype, error in errors.items())
    figures = ", ".join(f"{error:.1e} in {str(dtype)[6:]}" for dtype, error in errors.items())
    return healthy, f"{'works' if healthy else 'WRONG'}: gradient error {figures}"


def speed(device: torch.device) -> tuple[bool, str]:
    """As `examine`, for the paper's critic on the default back end."""
    batch = 64 if device.type == "cuda" else 8
    try:
        with use_backend("auto"):
            images = torch.randn(batch, 3, 64, 64, device=device)
            result = benchmark(models.dudley_critic().to(device), images, r1=True)
    except Exception as error:
        return False, f"FAILED: {error!r}"
    _, eager, ours, _, distance = result
    memory = (ours.peak_bytes or 0) / (eager.peak_bytes or 1)
    return distance is not None and distance < ERROR_LIMITS[torch.float32], (
        f"{result.speed_up:.1f}x eager for the paper's critic with R1 at batch {batch}: "
        f"{ours.seconds * 1e3:.1f} ms, {memory:.0%} of its memory, "
        f"first call {ours.first_call_seconds:.2f} s, gradient error {distance:.1e}"
    )


def cpu_description() -> str:
    threads = f"{torch.get_num_threads()} threads"
    if why_not("native", torch.device("cpu"), torch.float32):
        return threads
    return f"{threads}, {chosen_build()} kernels"


def doctor() -> bool:
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    devices = {torch.device("cpu"): cpu_description()}
    for index in range(torch.cuda.device_count()):
        devices[torch.device("cuda", index)] = torch.cuda.get_device_name(index)
    healthy = True
    for device, description in devices.items():
        print(f"\n{device} ({description})")
        for backend in NAMES:
            well, line = examine(backend, device)
            healthy &= well
            print(f"  {backend:<7} {line}")
        well, line = speed(device)
        healthy &= well
        print(f"  {'speed':<7} {line}")
    if len(devices) == 1:
        print("\nPyTorch sees no CUDA GPU.")
    return healthy

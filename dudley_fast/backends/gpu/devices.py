"""A launch goes to its tensors' device, and to that device's current stream."""

from functools import partial

import torch
from torch import Tensor

from ...binding import recorder


def replay_on_device_of(tensor: Tensor) -> None:
    if (record := recorder.get()) and tensor.is_cuda:
        record.context = partial(torch.cuda.device, tensor.get_device())


def current_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device >= 0 else 0

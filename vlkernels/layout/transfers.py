"""Moving data between numpy, the CPU and the device. Plans are made in numpy, so they also work while tracing."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """Read a tensor from its device, also among fake tensors."""
    with unset_fake_temporarily():
        return tensor.detach().cpu().numpy()


def to_device(array: NDArray[Any], device: torch.device | str) -> Tensor:
    return torch.from_numpy(np.array(array, order="C")).to(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor. A copy to a GPU goes on a stream of its own, so it overlaps the work queued before it."""
    if device.type != "cuda" or not tensor.is_cpu or tensor.requires_grad or not has_values(tensor):
        return tensor.to(device)
    compute, copies = torch.cuda.current_stream(device), copy_stream(device)
    with torch.cuda.stream(copies):
        moved = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    compute.wait_stream(copies)
    moved.record_stream(compute)
    return moved


@cache
def copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def cpu_table(array: NDArray[Any]) -> Tensor:
    """Make a CPU tensor that keeps its values among fake tensors."""
    with unset_fake_temporarily():
        return to_device(array, "cpu")


def usable_beside(table: Tensor, other: Tensor) -> Tensor:
    """Return `table`, made fake if `other`'s fake mode would refuse a real tensor."""
    if torch.compiler.is_compiling() or not isinstance(other, FakeTensor) or isinstance(table, FakeTensor):
        return table
    return table if other.fake_mode.allow_non_fake_inputs else other.fake_mode.from_tensor(table, static_shapes=True)

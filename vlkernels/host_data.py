"""Moving small tables between tensors and numpy. Plans are made in numpy, so they also work while tracing."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """One read from the tensor's device."""
    with unset_fake_temporarily():
        return tensor.detach().cpu().numpy()


def to_device(array: NDArray[Any], device: torch.device | str) -> Tensor:
    return torch.from_numpy(np.array(array, order="C")).to(device)


def host_table(array: NDArray[Any]) -> Tensor:
    """A CPU tensor that keeps its values among fake tensors."""
    with unset_fake_temporarily():
        return to_device(array, "cpu")


def usable_beside(table: Tensor, other: Tensor) -> Tensor:
    """`table`, made fake if `other`'s fake mode would refuse a real tensor."""
    if torch.compiler.is_compiling() or not isinstance(other, FakeTensor) or isinstance(table, FakeTensor):
        return table
    return table if other.fake_mode.allow_non_fake_inputs else other.fake_mode.from_tensor(table, static_shapes=True)

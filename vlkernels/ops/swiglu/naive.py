"""SwiGLU and its backward in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def forward(gate: Tensor, up: Tensor) -> Tensor:
    return (silu(gate) * up).contiguous()


def backward(gate: Tensor, up: Tensor, dout: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(dout * up, gate).contiguous(), (dout * silu(gate)).contiguous()

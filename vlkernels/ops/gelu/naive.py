"""GELU, or given `dout` its backward, in plain PyTorch."""

import torch
from torch import Tensor


def gelu(x: Tensor, dout: Tensor | None) -> Tensor:
    if dout is None:
        return torch.nn.functional.gelu(x.contiguous(), approximate="tanh")
    return torch.ops.aten.gelu_backward(dout, x, approximate="tanh").contiguous()

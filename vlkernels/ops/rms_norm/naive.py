"""RMSNorm and its backward in plain PyTorch."""

import torch
from torch import Tensor

from vlkernels.ops.dtypes import sum_dtype


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = sum_dtype(x.dtype)
    return torch.nn.functional.rms_norm(x.to(wide), weight.shape, weight.to(wide), eps).to(x.dtype).contiguous()


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = (x + residual).to(x.dtype).contiguous()
    return total, norm(total, weight, eps)


def backward(
    dtotal: Tensor | None, dnormed: Tensor, total: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    dnormed, x, weight = (tensor.to(sum_dtype(total.dtype)) for tensor in (dnormed, total, weight))
    scale = (x.square().mean(1, keepdim=True) + eps).rsqrt()
    unit, dunit = x * scale, dnormed * weight
    dx = (dunit - unit * (dunit * unit).mean(1, keepdim=True)) * scale
    dx = dx if dtotal is None else dx + dtotal
    return dx.to(total.dtype).contiguous(), (dnormed * unit).sum(0, keepdim=True)

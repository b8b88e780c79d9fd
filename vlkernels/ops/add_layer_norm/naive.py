"""The fused add and LayerNorm in plain PyTorch."""

import torch
from torch import Tensor

from vlkernels.ops.dtypes import sum_dtype


def forward(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total, wide = (x + residual).contiguous(), sum_dtype(x.dtype)
    normed = torch.nn.functional.layer_norm(total.to(wide), weight.shape, weight.to(wide), bias.to(wide), eps)
    return total, normed.to(x.dtype)


def backward(dtotal: Tensor, dnormed: Tensor, total: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    dnormed, x, weight = (tensor.to(sum_dtype(total.dtype)) for tensor in (dnormed, total, weight))
    _, mean, rstd = torch.native_layer_norm(x, weight.shape, None, None, eps)
    dx, *dparameters = torch.ops.aten.native_layer_norm_backward(
        dnormed, x, weight.shape, mean, rstd, weight, weight, [True] * 3
    )
    return (dx + dtotal).to(total.dtype).contiguous(), torch.stack(dparameters)

"""Rotary position embedding in plain PyTorch."""

import torch
from torch import Tensor

from vlkernels.ops.dtypes import sum_dtype


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [tokens, heads, dim]. Narrower tables turn only its first channels."""
    if (turned := cos.shape[1]) < x.shape[2]:
        return torch.cat([rotate(x[..., :turned], cos, sin), x[..., turned:]], dim=-1)
    first, second = x.chunk(2, dim=-1)
    return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


def _wide(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(sum_dtype(tensor.dtype)) for tensor in tensors]


def rotate_heads(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotate(*_wide(x, cos, sin)).to(x.dtype)


def rotate_qk(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotate(*_wide(qkv[:, :2].flatten(1, 2), cos, sin)).to(qkv.dtype)


def rotate_qkv_backward(dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.stack([*(rotate(*_wide(grad, cos, -sin)).to(dq.dtype) for grad in (dq, dk)), dv], dim=1).contiguous()


def norm_rotate(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide, cos, sin, weight = _wide(x, cos, sin, weight)
    return rotate(torch.nn.functional.rms_norm(wide, weight.shape, weight, eps), cos, sin).to(x.dtype)


def norm_rotate_backward(
    dout: Tensor, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    dnormed, (wide,) = rotate(*_wide(dout, cos, -sin)), _wide(x)
    inverse_rms = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit, dunit = wide * inverse_rms, dnormed * weight
    dx = (dunit - unit * (dunit * unit).mean(-1, keepdim=True)) * inverse_rms
    return dx.to(x.dtype).contiguous(), (dnormed * unit).sum((0, 1)).to(weight.dtype)

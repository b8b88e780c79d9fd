"""Rotary position embedding, for the tower's fused QKV and for the decoder's heads, normalised or not.

`cos` and `sin` are [tokens, dim] tables with equal halves. Element i of a head turns with element i + dim / 2.
A normalised head may be wider than the tables, and its other elements do not turn.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlkernels.ops.attention.backend import Triple
from vlkernels.ops.choice import checked, random_rows, uses_kernel
from vlkernels.ops.derivatives import first_order, registered_op
from vlkernels.ops.dtypes import sum_dtype as sum_dtype
from vlkernels.ops.rotary import naive


def rotate_qkv(qkv: Tensor, cos: Tensor, sin: Tensor, backend: str) -> Triple:
    """[tokens, 3, heads, dim] -> q and k, rotated in fp32, and v."""
    if not _are_trained(cos, sin) and uses_kernel("rotary", backend, qkv):
        return _RotateQKV.apply(qkv.contiguous(), cos, sin)
    q, k, v = qkv.unbind(1)
    cos, sin = cos.float(), sin.float()
    return naive.rotate(q, cos, sin).to(v.dtype), naive.rotate(k, cos, sin).to(v.dtype), v


def rotate(x: Tensor, cos: Tensor, sin: Tensor, backend: str) -> Tensor:
    """Rotate each head of [tokens, heads, dim], and keep its dtype."""
    if not _are_trained(cos, sin) and cos.shape[1] == x.shape[2] and uses_kernel("rotary", backend, x):
        return _rotate(x.contiguous(), cos, sin)
    return naive.rotate(x, cos, sin).to(x.dtype)


def norm_rotate(
    x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor, backend: str, zero_centered: bool = False
) -> Tensor:
    """RMSNorm of each head of [tokens, heads, dim], and then the rotation. `zero_centered` scales by 1 + weight."""
    if zero_centered:
        weight = 1 + weight.to(sum_dtype(weight.dtype))
    if not _are_trained(cos, sin) and uses_kernel("norm_rotary", backend, x):
        return _norm_rotate(x.contiguous(), cos, sin, weight.contiguous(), eps)
    if zero_centered:
        return naive.norm_rotate(x, cos, sin, weight, eps)
    return naive.rotate(weight * torch.nn.functional.rms_norm(x, weight.shape, eps=eps), cos, sin)


def _are_trained(cos: Tensor, sin: Tensor) -> bool:
    """The kernels give the tables no gradient, which learned frequencies need."""
    return cos.requires_grad or sin.requires_grad


class _RotateQKV(torch.autograd.Function):
    """Owns v too, so that backward fills one fused gradient and does not add up three mostly empty ones."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> Triple:
        ctx.save_for_backward(cos, sin)
        q, k = _rotate_qk(qkv, cos, sin).chunk(2, dim=1)
        return q, k, qkv[:, 2]

    @staticmethod
    @first_order
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        return _rotate_qkv_backward(dq, dk, dv, *ctx.saved_tensors), None, None


def _example(generator: np.random.Generator, *arguments: Any) -> list[Any]:
    small = random_rows(generator, *arguments)
    for table in (x for x in small if isinstance(x, Tensor) and x.ndim == 2):
        first, second = table.chunk(2, dim=1)
        second.copy_(first)
    return small


@registered_op("rotate")
@checked("rotary", "forward", naive.rotate_heads, _example)
def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    from vlkernels.ops.rotary import kernel

    return kernel.forward(x, cos, sin)


@registered_op("rotate_qk")
@checked("rotary", "forward", naive.rotate_qk, _example)
def _rotate_qk(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    from vlkernels.ops.rotary import kernel

    return kernel.forward(qkv.flatten(1, 2)[:, : 2 * qkv.shape[2]], cos, sin)


@registered_op("rotate_qkv_backward")
@checked("rotary", "backward", naive.rotate_qkv_backward, _example)
def _rotate_qkv_backward(dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    from vlkernels.ops.rotary import kernel

    dqkv = _fused_like(dq)
    kernel.backward(dqkv[:, 0], dq, cos, sin)
    kernel.backward(dqkv[:, 1], dk, cos, sin)
    dqkv[:, 2] = dv
    return dqkv


@registered_op("norm_rotate")
@checked("norm_rotary", "forward", naive.norm_rotate, _example)
def _norm_rotate(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float) -> Tensor:
    from vlkernels.ops.rotary import kernel

    return kernel.forward(x, cos, sin, weight, eps)


@registered_op("norm_rotate_backward")
@checked("norm_rotary", "backward", naive.norm_rotate_backward, _example)
def _norm_rotate_backward(
    dout: Tensor, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    from vlkernels.ops.rotary import kernel

    dx = x.new_empty(x.shape)
    return dx, kernel.backward(dx, dout, cos, sin, x, weight, eps).to(weight.dtype)


def _fused_like(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty((q.shape[0], 3, *q.shape[1:]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.eps = inputs[4]


@first_order
def _differentiate(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    dx, dweight = _norm_rotate_backward(dout, *ctx.saved_tensors, ctx.eps)
    return dx, None, None, dweight, None


def _save_tables(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


@first_order
def _rotate_back(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin = ctx.saved_tensors
    return _rotate(dout.contiguous(), cos, -sin), None, None


_rotate.register_fake(lambda x, *_: x.new_empty(x.shape))
_rotate.register_autograd(_rotate_back, setup_context=_save_tables)
_rotate_qk.register_fake(lambda qkv, *_: qkv.new_empty((qkv.shape[0], 2 * qkv.shape[2], qkv.shape[3])))
_rotate_qkv_backward.register_fake(_fused_like)
_norm_rotate.register_fake(lambda x, *_: x.new_empty(x.shape))
_norm_rotate_backward.register_fake(
    lambda _, x, cos, sin, weight, eps: (x.new_empty(x.shape), torch.empty_like(weight))
)
_norm_rotate.register_autograd(_differentiate, setup_context=_save)

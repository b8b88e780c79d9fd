"""The "cudnn" back end's library: cuDNN's fused attention, through PyTorch."""

import torch
from torch import Tensor

from vlkernels.ops import library_torch
from vlkernels.ops.backend import Triple
from vlkernels.ops.sliced import aligned

aten = torch.ops.aten


def forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    if _is_small(q, k):
        return library_torch.forward(q, k, v, causal, scale)
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
        *map(aligned, (q, k, v)), None, True, is_causal=causal, scale=scale
    )
    return out[..., : q.shape[-1]], lse.reshape(q.shape[:3])


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> Triple:
    if _is_small(q, k):
        return library_torch.backward(dout, q, k, v, out, lse, causal, scale)
    unused = q.new_zeros((), dtype=torch.int64)  # the dropout seed and offset
    lse = lse.unsqueeze(-1).clone(memory_format=torch.contiguous_format)
    grads = aten._scaled_dot_product_cudnn_attention_backward(
        *map(aligned, (dout, q, k, v, out)), lse, unused, unused, None, None, None, q.shape[2], k.shape[2], 0.0, causal,
        scale=scale,
    )  # fmt: skip
    dq, dk, dv = (grad[..., : q.shape[-1]] for grad in grads)
    return dq, dk, dv


def _is_small(q: Tensor, k: Tensor) -> bool:
    """cuDNN builds a plan for each new shape, which a completion's own few pairs cannot repay, and refuses length 1."""
    return q.shape[2] * k.shape[2] < 2**20 or min(q.shape[2], k.shape[2]) == 1

"""The "cudnn" back end's library: cuDNN's fused attention, through PyTorch."""

import torch
from torch import Tensor
from torch.backends import cudnn

from vlkernels.ops.attention.backend import Triple
from vlkernels.ops.attention.sliced import aligned

aten = torch.ops.aten


def widest_head(device: torch.device) -> int:
    """The limit that PyTorch's SDPA sets, which the ops below do not check."""
    return 256 if torch.cuda.get_device_capability(device) == (9, 0) and (cudnn.version() or 0) >= 91_000 else 128


def forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
        *map(aligned, (q, k, v)), None, True, is_causal=causal, scale=scale
    )
    return out[..., : q.shape[-1]], lse.reshape(q.shape[:3])


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> Triple:
    unused = q.new_zeros((), dtype=torch.int64)  # the dropout seed and offset
    lse = lse.unsqueeze(-1).clone(memory_format=torch.contiguous_format)
    grads = aten._scaled_dot_product_cudnn_attention_backward(
        *map(aligned, (dout, q, k, v, out)), lse, unused, unused, None, None, None, q.shape[2], k.shape[2], 0.0, causal,
        scale=scale,
    )  # fmt: skip
    dq, dk, dv = (grad[..., : q.shape[-1]] for grad in grads)
    return dq, dk, dv

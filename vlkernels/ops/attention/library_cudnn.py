"""The "cudnn" back end's library: cuDNN's fused attention, through PyTorch."""

import os

import torch
from torch import Tensor
from torch.backends import cudnn

from vlkernels.ops.attention.backend import Triple
from vlkernels.ops.attention.sliced import aligned

aten = torch.ops.aten


def is_switched_on() -> bool:
    """Whether all of PyTorch's switches allow cuDNN's attention. The ops below look at none of them."""
    deprioritized = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"
    return bool(cudnn.enabled) and torch.backends.cuda.cudnn_sdp_enabled() and not deprioritized


def why_unsupported(q: Tensor) -> str | None:
    """The limits that PyTorch's SDPA sets, which the ops below do not check."""
    version, dim = cudnn.version() or 0, q.shape[-1]
    if not is_switched_on():
        return (
            "needs cuDNN's attention, which is switched off by torch.backends.cudnn.enabled, "
            "TORCH_CUDNN_SDPA_DEPRIORITIZED or torch.backends.cuda.enable_cudnn_sdp (as vLLM does when it is imported)"
        )
    if version < 91_501:  # earlier ones are wrong at some lengths that 128 does not divide
        return "needs cuDNN 9.15.1 or later"
    if torch.cuda.get_device_capability(q.device) == (9, 0) and version > 92_200:
        return None if dim <= 128 or dim == 256 else "needs a head size of at most 128, or of 256"
    return None if dim <= 128 else "needs a head size of at most 128 on this GPU and cuDNN"


def fails_on_half_tiles(direction: str, device: torch.device) -> bool:
    """Whether dQ is NaN for a row whose log-sum-exp is under -88.7, where the number of keys is 64 modulo 128.

    The kernel leaves the empty half of its last tile unmasked. A check on random inputs cannot see that.
    """
    is_hopper = torch.cuda.get_device_capability(device)[0] == 9
    return direction == "backward" and is_hopper and (cudnn.version() or 0) < 92_600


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

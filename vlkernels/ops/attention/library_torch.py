"""The "torch" back end's library: PyTorch's own fused attention kernels, on the CPU and on CUDA."""

import torch
from einops import reduce, repeat
from torch import Tensor
from torch.nn.functional import pad

from vlkernels.ops.attention.backend import Triple
from vlkernels.ops.attention.sliced import aligned

aten = torch.ops.aten


def forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    if not q.is_cuda:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=causal, scale=scale)
    dim = q.shape[-1]
    q, k, v = map(aligned, (q, k, v))
    if q.dtype == torch.float32:
        k, v = _per_query_head(k, q), _per_query_head(v, q)
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, is_causal=causal, scale=scale)
    else:
        out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v, is_causal=causal, scale=scale)
    return out[..., :dim], lse[..., : q.shape[2]]


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> Triple:
    if not q.is_cuda:
        # This kernel sums its blocks in the inputs' dtype, so in 16 bits its error would grow with the length.
        wide = (tensor.to(lse.dtype) for tensor in (dout, q, k, v, out))
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(*wide, lse, 0.0, causal, scale=scale)
    dim, kv_heads = q.shape[-1], k.shape[1]
    dout, q, k, v, out = map(aligned, (dout, q, k, v, out))
    if q.dtype == torch.float32:
        unused = torch.zeros((), dtype=torch.int64, device="cpu")  # the dropout seed and offset
        lse = pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf).contiguous()  # this kernel reads 32 rows at a time
        k, v = _per_query_head(k, q), _per_query_head(v, q)
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            dout, q, k, v, None, out, lse, unused, unused, 0.0, [True, True, True, False], causal, scale=scale
        )
        dk, dv = (reduce(grad, "b (h g) l d -> b h l d", "sum", h=kv_heads) for grad in (dk, dv))
    else:
        unused = q.new_empty(2, dtype=torch.uint64)
        dq, dk, dv = aten._scaled_dot_product_flash_attention_backward(
            dout, q, k, v, out, lse.contiguous(), None, None, q.shape[2], k.shape[2], 0.0, causal, unused, unused,
            scale=scale,
        )  # fmt: skip
    return dq[..., :dim], dk[..., :dim], dv[..., :dim]


def _per_query_head(tensor: Tensor, q: Tensor) -> Tensor:
    return repeat(tensor, "b h l d -> b (h g) l d", g=q.shape[1] // tensor.shape[1])

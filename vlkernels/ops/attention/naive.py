"""Attention as a dense softmax in plain PyTorch."""

from collections.abc import Sequence

import torch
from einops import reduce, repeat
from torch import Tensor

from vlkernels.layout.spans import Ints


def visible_mask(spans: Ints, queries: int, keys: int, device: torch.device) -> Tensor:
    visible = torch.zeros(queries, keys, dtype=torch.bool, device=device)
    for k_start, k_stop, q_start, q_stop, causal in spans.tolist():
        block = visible[q_start:q_stop, k_start:k_stop].fill_(True)
        block.copy_(block.tril() if causal else block)
    return visible


def dense(inputs: Sequence[Tensor], visible: Tensor, scale: float, direction: str) -> Sequence[Tensor]:
    """out and lse, and for the backward dq, dk and dv. They are written out, since an op has no autograd inside."""
    q, k, v, dout = inputs
    kv_heads = k.shape[1]
    k, v = (repeat(x, "t h d -> t (h g) d", g=q.shape[1] // kv_heads) for x in (k, v))
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1)
    forward = [torch.einsum("hqk,khd->qhd", weights, v), scores.logsumexp(-1)]
    if direction == "forward":
        return forward
    dweights = torch.einsum("qhd,khd->hqk", dout, v)
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdim=True)) * scale
    dk, dv = torch.einsum("hqk,qhd->khd", dscores, q), torch.einsum("hqk,qhd->khd", weights, dout)
    summed = [reduce(grad, "t (h g) d -> t h d", "sum", h=kv_heads) for grad in (dk, dv)]
    return [*forward, torch.einsum("hqk,khd->qhd", dscores, k), *summed]


def extended(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> Sequence[Tensor]:
    share = torch.sigmoid(part_lse - lse).T[..., None]
    return (out + share * (part - out.to(lse.dtype))).to(out.dtype), torch.logaddexp(lse, part_lse.to(lse.dtype))

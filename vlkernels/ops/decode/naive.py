"""Decoding attention without Triton."""

import torch
from torch import Tensor

from vlkernels.ops.attention import library_torch
from vlkernels.ops.decode.plan import DecodePlan, Read
from vlkernels.ops.dtypes import sum_dtype


def shared(q: Tensor, k: Tensor, v: Tensor, plan: DecodePlan, scale: float, into: Tensor) -> Tensor:
    """The same sharing on PyTorch's own attention kernel."""
    (requests, heads, dim), kv_heads = q.shape, k.shape[2]
    # A request is in at most one read of shared keys and one of its own, so it has two parts.
    out = q.new_zeros((2, requests, kv_heads, heads // kv_heads, dim), dtype=sum_dtype(q.dtype))
    lse = out.new_full(out.shape[:-1], torch.finfo(out.dtype).min)
    for read in plan.reads:
        queries = q[read.requests].reshape(read.batch, -1, *out.shape[2:]).transpose(1, 2)
        part, part_lse = library_torch.forward(
            queries.flatten(2, 3), _gathered(k, read), _gathered(v, read), False, scale
        )
        for whole, rows in ((out, part), (lse, part_lse)):
            rows = rows.unflatten(2, queries.shape[2:4]).transpose(1, 2).flatten(0, 1)
            whole[int(read.own), read.requests] = rows.to(whole.dtype)
    return into.copy_(out[0].lerp_(out[1], (lse[1] - lse[0]).sigmoid_()[..., None]).flatten(1, 2))


def _gathered(cache: Tensor, read: Read) -> Tensor:
    """[batch, kv_heads, keys, dim]"""
    pages = cache[read.pages] if isinstance(read.pages, slice) else cache.index_select(0, read.pages)
    return pages.reshape(read.batch, -1, *cache.shape[2:])[:, : read.keys].transpose(1, 2)


def dense(q: Tensor, k: Tensor, v: Tensor, plan: DecodePlan, scale: float, _: Tensor) -> Tensor:
    """Each request reads all its keys for itself."""
    k, v = (x[plan.table].flatten(1, 2).transpose(1, 2) for x in (k, v))
    scores = q.unflatten(1, (k.shape[1], -1)) @ k.mT * scale  # [requests, kv_heads, group, keys]
    unwritten = torch.arange(k.shape[2], device=k.device) >= plan.lengths[:, None, None, None]
    return (scores.masked_fill(unwritten, -torch.inf).softmax(-1) @ v).flatten(1, 2)

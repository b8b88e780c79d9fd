"""Attention of one new token per request over a paged cache, with shared pages read once."""

import torch
from torch import Tensor

from vlkernels.ops import library_torch
from vlkernels.ops.backend import sum_dtype
from vlkernels.ops.choice import uses_kernel
from vlkernels.ops.decode_plan import DecodePlan, Read


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, plan: DecodePlan, scale: float, backend: str, out: Tensor | None = None
) -> Tensor:
    """[requests, heads, dim], like `q`, with zeros for padding. It has no gradient.

    `k` and `v` are [pages, page size, kv_heads, dim] with equal strides, and already hold the new token's.
    """
    out = q.new_empty(q.shape) if out is None else out
    if not uses_kernel("decode", backend, q):
        return out.copy_(_reference(q, k, v, plan, scale))
    if k.stride() != v.stride() or k.stride(3) != 1 or not out[0].is_contiguous():
        raise ValueError(
            f"the decode kernel needs keys and values of equal strides that end in 1, and an output with adjacent "
            f"heads; got {k.stride()}, {v.stride()} and {out.stride()}"
        )
    from vlkernels.kernels import decode as kernel

    q = q if q[0].is_contiguous() else q.contiguous()
    kernel.decode(out, q, k, v, scale, plan.table, plan.tasks, plan.parts, plan.room)
    return out


def _reference(q: Tensor, k: Tensor, v: Tensor, plan: DecodePlan, scale: float) -> Tensor:
    """The same sharing on PyTorch's own attention kernel."""
    q = q.unflatten(1, (k.shape[2], -1))  # [requests, kv_heads, group, dim]
    out = q.new_zeros(q.shape, dtype=sum_dtype(q.dtype))
    lse = out.new_full((*q.shape[:3], 1), -torch.inf)
    for read in plan.reads:
        batch, rows = read.batch, read.requests
        keys, values = (_gathered(x, read) for x in (k, v))
        queries = q.index_select(0, rows).unflatten(0, (batch, -1)).transpose(1, 2).flatten(2, 3)
        part, part_lse = library_torch.forward(queries, keys, values, False, scale)
        part, part_lse = (
            x.unflatten(2, (-1, q.shape[2])).transpose(1, 2).flatten(0, 1) for x in (part, part_lse[..., None])
        )
        old_lse = lse.index_select(0, rows)
        out.index_copy_(0, rows, out.index_select(0, rows).lerp_(part.to(out.dtype), (part_lse - old_lse).sigmoid_()))
        lse.index_copy_(0, rows, torch.logaddexp(old_lse, part_lse))
    return out.flatten(1, 2)


def _gathered(cache: Tensor, read: Read) -> Tensor:
    """[batch, kv_heads, keys, dim]"""
    pages = cache[read.pages] if isinstance(read.pages, slice) else cache.index_select(0, read.pages)
    return pages.reshape(read.batch, -1, *cache.shape[2:])[:, : read.keys].transpose(1, 2)

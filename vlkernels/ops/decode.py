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
    return out[0].lerp_(out[1], (lse[1] - lse[0]).sigmoid_()[..., None]).flatten(1, 2)


def _gathered(cache: Tensor, read: Read) -> Tensor:
    """[batch, kv_heads, keys, dim]"""
    pages = cache[read.pages] if isinstance(read.pages, slice) else cache.index_select(0, read.pages)
    return pages.reshape(read.batch, -1, *cache.shape[2:])[:, : read.keys].transpose(1, 2)

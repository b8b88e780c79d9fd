"""Attention of one new token per request over a paged cache, with shared pages read once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlkernels.host_data import to_device
from vlkernels.ops import library_torch
from vlkernels.ops.backend import sum_dtype
from vlkernels.ops.checks import has_failed
from vlkernels.ops.choice import checked, uses_kernel
from vlkernels.ops.decode_plan import DecodePlan, DecodePlanner, Read
from vlkernels.ops.examples import random_like


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, plan: DecodePlan, scale: float, backend: str, out: Tensor | None = None
) -> Tensor:
    """[requests, heads, dim], like `q`, with zeros for padding. It has no gradient.

    `k` and `v` are [pages, page size, kv_heads, dim] with equal strides, and already hold the new token's.
    """
    out = q.new_empty(q.shape) if out is None else out
    if not uses_kernel("decode", backend, q):
        return _reference(q, k, v, plan, scale, out)
    if k.stride() != v.stride() or k.stride(3) != 1 or not out[0].is_contiguous():
        raise ValueError(
            f"the decode kernel needs keys and values of equal strides that end in 1, and an output with adjacent "
            f"heads; got {k.stride()}, {v.stride()} and {out.stride()}"
        )
    return _kernel(q if q[0].is_contiguous() else q.contiguous(), k, v, plan, scale, out)


def kernels_are_sound(heads: int, kv_heads: int, dim: int, page: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Has them checked now, for an engine that captures its steps. What would replace them cannot be captured."""
    q = torch.zeros(2, heads, dim, dtype=dtype, device=device)
    k, v = q.new_zeros(2, page, kv_heads, 2 * dim).chunk(2, dim=-1)
    table = torch.zeros(2, 1, dtype=torch.int32, device=device)
    plan = DecodePlanner.of(heads, kv_heads, page, device).plan(table, table[:, 0] + 1, "triton")
    decode_attention(q, k, v, plan, 1.0, "triton")
    return not has_failed("decode")


def _reference(q: Tensor, k: Tensor, v: Tensor, plan: DecodePlan, scale: float, into: Tensor) -> Tensor:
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


def _dense(q: Tensor, k: Tensor, v: Tensor, plan: DecodePlan, scale: float, _: Tensor) -> Tensor:
    """Each request reads all its keys for itself."""
    k, v = (x[plan.table].flatten(1, 2).transpose(1, 2) for x in (k, v))
    scores = q.unflatten(1, (k.shape[1], -1)) @ k.mT * scale  # [requests, kv_heads, group, keys]
    unwritten = torch.arange(k.shape[2], device=k.device) >= plan.lengths[:, None, None, None]
    return (scores.masked_fill(unwritten, -torch.inf).softmax(-1) @ v).flatten(1, 2)


def _example(
    generator: np.random.Generator, q: Tensor, k: Tensor, v: Tensor, plan: DecodePlan, scale: float, out: Tensor
) -> tuple[Any, ...]:
    """Three requests that share enough keys for two tasks, and have a page each of their own."""
    page, shared = plan.page_size, -(-300 // plan.page_size)
    table = np.array([[*range(shared), shared + request] for request in range(3)], dtype=np.int32)
    lengths = shared * page + np.array([1, (page + 1) // 2, page], dtype=np.int32)
    planner = DecodePlanner(page, plan.tiles.shape[1], splits=2)
    small = planner.plan(to_device(table, q.device), to_device(lengths, q.device), "torch")
    q, k, v, out = (random_like(x, rows, generator) for x, rows in ((q, 3), (k, shared + 3), (v, shared + 3), (out, 3)))
    return q, k, v, small, q.shape[2] ** -0.5, out


@checked("decode", "forward", _reference, _example, _dense)
def _kernel(q: Tensor, k: Tensor, v: Tensor, plan: DecodePlan, scale: float, out: Tensor) -> Tensor:
    from vlkernels.kernels import decode as kernel

    kernel.decode(out, q, k, v, scale, plan.table, plan.tasks, plan.parts, plan.room)
    return out

"""Attention of one new token per request over a paged cache, with shared pages read once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.transfers import to_device
from vlkernels.ops.checks import has_failed
from vlkernels.ops.choice import checked, uses_kernel
from vlkernels.ops.decode import naive
from vlkernels.ops.decode.plan import DecodePlan, DecodePlanner
from vlkernels.ops.examples import random_like


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, plan: DecodePlan, scale: float, backend: str, out: Tensor | None = None
) -> Tensor:
    """[requests, heads, dim], like `q`, with zeros for padding. It has no gradient.

    `k` and `v` are [pages, page size, kv_heads, dim] with equal strides, and already hold the new token's.
    """
    out = q.new_empty(q.shape) if out is None else out
    if not uses_kernel("decode", backend, q):
        return naive.shared(q, k, v, plan, scale, out)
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


@checked("decode", "forward", naive.shared, _example, naive.dense)
def _kernel(q: Tensor, k: Tensor, v: Tensor, plan: DecodePlan, scale: float, out: Tensor) -> Tensor:
    from vlkernels.ops.decode import kernel

    kernel.decode(out, q, k, v, scale, plan.table, plan.tasks, plan.parts, plan.room)
    return out

"""Attention of one new token per request over a paged cache, with shared pages read once."""

import torch
from einops import rearrange
from torch import Tensor

from vlkernels.ops import library_torch
from vlkernels.ops.backend import sum_dtype
from vlkernels.ops.choice import uses_kernel
from vlkernels.ops.decode_plan import DecodePlan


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
    """All the requests' own keys in one padded batch, and then each tile's shared keys through PyTorch's kernel."""
    page_size, kv_heads = k.shape[1:3]
    q = q.unflatten(1, (kv_heads, -1))  # [requests, kv_heads, group, dim]
    out, lse = _attend_to_own_keys(q, k, v, plan, scale)
    for tile, shared in zip(plan.tiles.tolist(), plan.shared.tolist(), strict=True):
        if members := [request for request in tile if request >= 0]:
            pages = plan.table[members[0], : shared // page_size]
            keys, values = (rearrange(x.index_select(0, pages), "p s h d -> 1 h (p s) d") for x in (k, v))
            queries = rearrange(q[members], "r h g d -> 1 h (r g) d").contiguous()
            part, part_lse = library_torch.forward(queries, keys, values, False, scale)
            part = rearrange(part, "1 h (r g) d -> r h g d", r=len(members)).to(out.dtype)
            lead = rearrange(part_lse, "1 h (r g) -> r h g 1", r=len(members)) - lse[members]
            out[members] = out[members].lerp(part, lead.sigmoid())
    return out.flatten(1, 2)


def _attend_to_own_keys(q: Tensor, k: Tensor, v: Tensor, plan: DecodePlan, scale: float) -> tuple[Tensor, Tensor]:
    page_size, wide = k.shape[1], sum_dtype(q.dtype)
    position = plan.shared[:, None] + torch.arange(int((plan.lengths - plan.shared).max()), device=q.device)
    unwritten = position >= plan.lengths[:, None]
    position = position.masked_fill(unwritten, 0)
    page, slot = plan.table.gather(1, position // page_size).masked_fill(unwritten, 0), position % page_size
    keys, values = (x[page, slot].masked_fill(unwritten[..., None, None], 0).to(wide).transpose(1, 2) for x in (k, v))
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        scores = (q.to(wide) @ keys.mT * scale).masked_fill(unwritten[:, None, None], -torch.inf)
        weights = scores.softmax(-1).masked_fill(unwritten[:, None, None], 0)  # a request may have no own key
        return weights @ values, scores.logsumexp(-1, keepdim=True)

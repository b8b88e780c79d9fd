"""A back end made of a library's dense kernels: it runs a mask's slices on them and merges the results in fp32."""

from functools import lru_cache
from typing import Protocol

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from vlkernels.layout.slices import Slice, slices_of
from vlkernels.layout.spans import spans_from_bytes
from vlkernels.ops.backend import Triple, empty_softmax, zero_gradient


class Library(Protocol):
    """Tensors are [batch, heads, length, dim] with a last stride of 1; the log-sum-exp is [batch, heads, length].

    Causal calls are square and every query has a key, so libraries that differ on those points agree here.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Triple:
        """`out` and `lse` may be those of a softmax over more keys than these. The result may be wider than q."""


class SlicedBackend:
    def __init__(self, library: Library, merge_on: str) -> None:
        self._library, self._merge_on = library, merge_on

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, spans: bytes, scale: float, into: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        q, k, v = map(_unit_last_stride, (q, k, v))
        slices = cached_slices(spans, len(q))

        def run(piece: Slice) -> tuple[Tensor, Tensor]:
            out, lse = self._library.forward(*_inputs(piece, q, k, v), piece.causal, scale)
            return _unbatch(out), rearrange(lse, "b h l -> h (b l)")

        if into is None and _is_one_call(slices, q, k):
            out, lse = run(slices[0])
            return out.contiguous(), lse.contiguous()

        out, lse = into or empty_softmax(q)
        for piece in slices:
            rows = piece.queries
            if into is None and piece.first_for_queries:
                out[rows], lse[:, rows] = run(piece)
            else:
                merge(out[rows], lse[:, rows], *run(piece), self._merge_on)
        return into or (out.to(q.dtype), lse)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        spans: bytes,
        scale: float,
        into: Triple | None = None,
    ) -> Triple:
        q, k, v = map(_unit_last_stride, (q, k, v))
        dout = dout.contiguous()
        slices = cached_slices(spans, len(q))

        def run(piece: Slice) -> list[Tensor]:
            rows = piece.queries
            grads = self._library.backward(
                _batch(dout[rows], piece),
                *_inputs(piece, q, k, v),
                _batch(out[rows], piece),
                rearrange(lse[:, rows], "h (b l) -> b h l", b=piece.count),
                piece.causal,
                scale,
            )
            return [_unbatch(grad) for grad in grads]

        if into is None and _is_one_call(slices, q, k):
            dq, dk, dv = (grad.to(q.dtype) for grad in run(slices[0]))
            return dq.contiguous(), dk.contiguous(), dv.contiguous()

        dq, dk, dv = into or map(zero_gradient, (q, k, v))
        for piece in slices:
            for total, part in zip((dq[piece.queries], dk[piece.keys], dv[piece.keys]), run(piece), strict=True):
                total += part
        return into or (dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype))


def merge(out: Tensor, lse: Tensor, part_out: Tensor, part_lse: Tensor, on: str) -> None:
    """Extend a softmax by more keys, in place, on "triton" or "torch". `lse` may be -inf; `part_lse` is not."""
    if on == "triton":
        from vlkernels.kernels.merge import merge_outputs

        merge_outputs(out, part_out, part_lse - lse)
    else:
        out.lerp_(part_out.to(out.dtype), rearrange(torch.sigmoid(part_lse - lse), "h t -> t h 1"))
    lse.copy_(torch.logaddexp(lse, part_lse))


def aligned(tensor: Tensor) -> Tensor:
    """For CUDA libraries, which need every row to start at a multiple of 8 elements. Pads the head with zeros."""
    if any(size % 8 for size in (tensor.shape[-1], tensor.storage_offset(), *tensor.stride()[:-1])):
        padded = pad(tensor.transpose(1, 2), (0, -tensor.shape[-1] % 8))
        return padded.contiguous().transpose(1, 2)
    return tensor


@lru_cache(maxsize=256)
def cached_slices(spans: bytes, queries: int) -> list[Slice]:
    return slices_of(spans_from_bytes(spans), queries)


def _is_one_call(slices: list[Slice], q: Tensor, k: Tensor) -> bool:
    return len(slices) == 1 and (slices[0].queries, slices[0].keys) == (slice(0, len(q)), slice(0, len(k)))


def _inputs(piece: Slice, q: Tensor, k: Tensor, v: Tensor) -> Triple:
    return _batch(q[piece.queries], piece), _batch(k[piece.keys], piece), _batch(v[piece.keys], piece)


def _batch(rows: Tensor, piece: Slice) -> Tensor:
    return rearrange(rows, "(b l) h d -> b h l d", b=piece.count)


def _unbatch(batch: Tensor) -> Tensor:
    return rearrange(batch, "b h l d -> (b l) h d")


def _unit_last_stride(tensor: Tensor) -> Tensor:
    # With any other last stride the CPU kernel is silently wrong. BLAS also refuses rows that overlap.
    plain = tensor.stride(2) == 1 and tensor.stride(0) >= tensor.shape[2]
    return tensor if plain else tensor.clone(memory_format=torch.contiguous_format)

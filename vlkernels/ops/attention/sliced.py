"""A back end made of a library's dense kernels: it runs a mask's slices on them and merges the results."""

from dataclasses import dataclass
from typing import Protocol

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from vlkernels.ops.attention.backend import Backend, Triple, empty_softmax, zero_gradient
from vlkernels.ops.attention.merge import merge
from vlkernels.ops.attention.slices import Slice
from vlkernels.ops.attention.split import Split, only_slices
from vlkernels.ops.dtypes import sum_dtype


class Library(Protocol):
    """Tensors are [batch, heads, length, dim] with a last stride of 1; the log-sum-exp is [batch, heads, length].

    Causal calls are square and every query has a key, so libraries that differ on those points agree here.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Triple:
        """`out` and `lse` may be those of a softmax over more keys than these. The result may be wider than q."""


@dataclass(frozen=True)
class SlicedBackend:
    library: Library
    merge_on: str
    split: Split | None = None  # of the one table that this is made for; None gives the library all of any table
    rest: Backend | None = None  # for `split.rest`

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, spans: bytes, scale: float, into: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        q, k, v = map(_unit_last_stride, (q, k, v))
        split = self.split or only_slices(spans, len(q))
        # A library rounds its result to its inputs' dtype. A CPU's can run in that of the sum; a GPU's cannot.
        dtype = into[0].dtype if into and q.is_cpu else q.dtype

        def run(piece: Slice) -> tuple[Tensor, Tensor]:
            q_part, k_part, v_part = (part.to(dtype) for part in _inputs(piece, q, k, v))
            out, lse = self.library.forward(q_part, k_part, v_part, piece.causal, scale)
            return _unbatch(out), rearrange(lse, "b h l -> h (b l)")

        if into is None and _is_one_call(split, q, k):
            out, lse = run(split.slices[0])
            return out.contiguous(), lse.contiguous()

        out, lse = into or empty_softmax(q, output_dtype(split, q))
        for piece in split.slices:
            rows = piece.queries
            if into is None and piece.first_for_queries:
                out[rows], lse[:, rows] = run(piece)
            else:
                merge(out[rows], lse[:, rows], *run(piece), self.merge_on)
        if self.rest is not None:
            self.rest.forward(q, k, v, split.rest, scale, (out, lse))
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
        split = self.split or only_slices(spans, len(q))

        def run(piece: Slice) -> list[Tensor]:
            rows = piece.queries
            grads = self.library.backward(
                _batch(dout[rows], piece),
                *_inputs(piece, q, k, v),
                _batch(out[rows], piece),
                rearrange(lse[:, rows], "h (b l) -> b h l", b=piece.count),
                piece.causal,
                scale,
            )
            return [_unbatch(grad) for grad in grads]

        if into is None and _is_one_call(split, q, k):
            dq, dk, dv = (grad.to(q.dtype) for grad in run(split.slices[0]))
            return dq.contiguous(), dk.contiguous(), dv.contiguous()

        dq, dk, dv = into or map(zero_gradient, (q, k, v))
        for piece in split.slices:
            for total, part in zip((dq[piece.queries], dk[piece.keys], dv[piece.keys]), run(piece), strict=True):
                total += part
        if self.rest is not None:
            self.rest.backward(dout, q, k, v, out, lse, split.rest, scale, (dq, dk, dv))
        return into or (dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype))


def output_dtype(split: Split, q: Tensor) -> torch.dtype:
    """A library rounds its result to q's dtype anyway, so only a query with several slices gains from a wider one."""
    return sum_dtype(q.dtype) if split.overlaps else q.dtype


def aligned(tensor: Tensor) -> Tensor:
    """For CUDA libraries, which need every row to start at a multiple of 8 elements. Pads the head with zeros."""
    if any(size % 8 for size in (tensor.shape[-1], tensor.storage_offset(), *tensor.stride()[:-1])):
        padded = pad(tensor.transpose(1, 2), (0, -tensor.shape[-1] % 8))
        return padded.contiguous().transpose(1, 2)
    return tensor


def _is_one_call(split: Split, q: Tensor, k: Tensor) -> bool:
    everything = slice(0, len(q)), slice(0, len(k))
    return not split.rest and [(piece.queries, piece.keys) for piece in split.slices] == [everything]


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

"""The "torch" back end: runs a mask's slices on PyTorch's flash kernels and merges them in fp32."""

from functools import lru_cache

import torch
from einops import rearrange
from torch import Tensor

from vlkernels.layout.slices import Slice, slices_of
from vlkernels.layout.spans import spans_from_bytes
from vlkernels.ops import torch_flash
from vlkernels.ops.backend import Triple, empty_softmax, zero_gradient


def forward(
    q: Tensor, k: Tensor, v: Tensor, spans: bytes, scale: float, into: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    q, k, v = map(_unit_last_stride, (q, k, v))
    slices = _slices(spans, len(q))

    def run(piece: Slice) -> tuple[Tensor, Tensor]:
        out, lse = torch_flash.forward(*_inputs(piece, q, k, v), piece.causal, scale)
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
            _merge(out[rows], lse[:, rows], *run(piece))
    return into or (out.to(q.dtype), lse)


def backward(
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
    slices = _slices(spans, len(q))

    def run(piece: Slice) -> list[Tensor]:
        rows = piece.queries
        grads = torch_flash.backward(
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


def _merge(out: Tensor, lse: Tensor, part_out: Tensor, part_lse: Tensor) -> None:
    """Extend a softmax by more keys, in place. `lse` may be -inf; `part_lse` is not."""
    share = rearrange(torch.sigmoid(part_lse - lse), "h t -> t h 1")
    out.lerp_(part_out.to(out.dtype), share)
    lse.copy_(torch.logaddexp(lse, part_lse))


@lru_cache(maxsize=256)
def _slices(spans: bytes, queries: int) -> list[Slice]:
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

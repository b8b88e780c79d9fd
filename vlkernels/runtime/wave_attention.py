"""Attention of a wave of completions, over their own tokens and the kept keys of their prompts.

Under context parallelism the keys stay where they are, with their gradients. A wave is short beside its prompts, so its
queries travel: each rank attends for all of them over the keys that it holds, and a query's own rank merges the parts.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.mask import spans_of
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import cpu_table, to_device, usable_beside
from vlkernels.ops.attention.backend import empty_softmax, zero_gradient
from vlkernels.ops.attention.memo import Memo, Softmax, recalled
from vlkernels.ops.attention.registered import attention_backward_into, attention_forward_into
from vlkernels.ops.derivatives import first_order
from vlkernels.packing.shard import Shard
from vlkernels.runtime.kept import Kept, graph_anchor


class WaveAttention:
    """One rank's part of it. Built once and used by every layer.

    Args:
        shard: of the wave's pack.
        kept_spans: for each pass over prompts, what the wave's tokens see of this rank's kept keys.
    """

    def __init__(self, shard: Shard, kept_spans: Sequence[Ints]) -> None:
        self.backend, self._comm = shard.backend, shard.parallelism.cp
        self.tables = [cpu_table(spans) for spans in (_own_spans(shard), *kept_spans)]
        if self._comm:
            by_rank = np.argsort(shard.owners, kind="stable")
            self._counts = np.bincount(shard.owners, minlength=self._comm.size).tolist()
            self._to_ranks, self._to_pack = (to_device(order, shard.device) for order in (by_rank, by_rank.argsort()))

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, kept: Sequence[Kept], memo: Memo | None
    ) -> Tensor:
        """q, k and v are checked, and of this rank's tokens. `kept` has this layer's keys and values of each pass."""
        return _Attention.apply(q, k, v, graph_anchor(q), self, kept, scale, memo)

    def gathered(self, own: Tensor) -> Tensor:
        """Take [this rank's tokens, ...] to [the wave's tokens, ...]."""
        if self._comm is None:
            return own.contiguous()
        return self._comm.swap([own.contiguous()] * self._comm.size, self._counts)[self._to_pack]

    def parts(self, whole: Tensor) -> Tensor:
        """Take every rank's [the wave's tokens, ...] to [ranks, this rank's tokens, ...]."""
        assert self._comm is not None
        size, count = self._comm.size, self._counts[self._comm.rank]
        return self._comm.swap(whole[self._to_ranks].split(self._counts), [count] * size).unflatten(0, (size, count))

    def merged(self, out: Tensor, lse: Tensor) -> Softmax:
        """Turn every rank's softmax over its own keys into this rank's tokens' softmax over all the keys."""
        if self._comm is None:
            return out, lse
        outs, lses = self.parts(out), self.parts(lse.T)
        total = lses.logsumexp(0)  # [tokens, heads]; finite, since each token sees itself
        return outs.mul_((lses - total).exp()[..., None]).sum(0), total.T.contiguous()

    def summed(self, dq: Tensor) -> Tensor:
        return dq if self._comm is None else self.parts(dq).sum(0)


def _own_spans(shard: Shard) -> Ints:
    """Return what all of the wave's tokens see of this rank's: a causal span for each run within one completion."""
    spans, keys = spans_of(shard.pack.mask), shard.rows
    segment = np.searchsorted(spans[:, 1], keys, side="right")
    starts = np.flatnonzero((np.diff(keys, prepend=-2) != 1) | (np.diff(segment, prepend=-1) != 0))
    stops = np.append(starts[1:], len(keys))
    return np.stack([starts, stops, keys[starts], spans[segment[starts], 3], np.ones_like(starts)], axis=1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        anchor: Tensor,
        wave: WaveAttention,
        kept: Sequence[Kept],
        scale: float,
        memo: Memo | None,
    ) -> Tensor:
        def attend() -> Softmax:
            queries = wave.gathered(q)
            out, lse = empty_softmax(queries)
            for (keys, values), table in zip([(k, v), *(one.tensors for one in kept)], wave.tables, strict=True):
                attention_forward_into(queries, keys, values, usable_beside(table, q), scale, wave.backend, out, lse)
            out, lse = wave.merged(out, lse)
            return out.to(q.dtype), lse

        out, lse = recalled(memo, attend)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.wave, ctx.kept, ctx.scale = wave, kept, scale
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, lse), wave = ctx.saved_tensors, ctx.wave
        q, dout, out, lse = *map(wave.gathered, (q, dout, out)), wave.gathered(lse.T).T.contiguous()
        dq, dk, dv = map(zero_gradient, (q, k, v))
        blocks = [((k, v), (dk, dv)), *((one.tensors, one.gradient_sums()) for one in ctx.kept)]
        for ((keys, values), (dkeys, dvalues)), table in zip(blocks, wave.tables, strict=True):
            settings = usable_beside(table, q), ctx.scale, wave.backend
            attention_backward_into(q, keys, values, *settings, dout, out, lse, dq, dkeys, dvalues)
        return wave.summed(dq).to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None, None, None, None

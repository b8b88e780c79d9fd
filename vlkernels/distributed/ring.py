"""Ring attention: queries stay where they are while keys and values go round."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from vlkernels.distributed.communicator import Communicator, Transfer
from vlkernels.layout.partition import spans_between, spans_within
from vlkernels.layout.queries import spans_for_queries
from vlkernels.layout.spans import Ints, visible_pairs
from vlkernels.layout.transfers import cpu_table, usable_beside
from vlkernels.ops.attention.backend import empty_softmax, zero_gradient
from vlkernels.ops.attention.memo import Memo, attention_with_memo, recalled
from vlkernels.ops.attention.registered import attention_backward_into, attention_forward_into
from vlkernels.ops.derivatives import first_order


class Ring:
    """One rank's schedule. At step s it holds the keys and values of the member s places before it."""

    def __init__(
        self,
        comm: Communicator,
        members: Sequence[int],
        shards: Sequence[Ints],
        spans: Ints,
        queries: Ints | None = None,
    ) -> None:
        """Member i is rank `members[i]` of the group, and holds the pack's tokens `shards[i]`.

        `queries` are those of this rank's tokens that attend, if not all do.
        """
        size, place = len(members), members.index(comm.rank)
        self._comm = comm
        self._next, self._previous = members[(place + 1) % size], members[place - 1]
        held = [shards[place - step] for step in range(size)]
        self._lengths = [len(tokens) for tokens in held]
        own = spans_within(spans, held[0]) if queries is None else spans_for_queries(spans, queries, held[0])
        queries = held[0] if queries is None else queries
        blocks = [own, *(spans_between(spans, queries, keys) for keys in held[1:])]
        self._tables = [cpu_table(block) for block in blocks]
        self._has_work = [visible_pairs(block) > 0 for block in blocks]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, backend: str, memo: Memo | None) -> Tensor:
        if len(self._lengths) == 1:
            return attention_with_memo(q, k, v, self._tables[0], scale, backend, memo)
        return _RingAttention.apply(q, k, v, self, scale, backend, memo)

    def steps(self, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield each step's [2, keys, kv_heads, dim] block, and its span table if any of it is visible.

        The next block is already on its way when a step is handed out.
        """
        block = torch.stack([k, v])
        for step, table in enumerate(self._tables):
            incoming, transfer = self.pass_on(block, step) if step + 1 < len(self._tables) else (block, Transfer([]))
            yield block, usable_beside(table, k) if self._has_work[step] else None
            transfer.wait()
            block = incoming

    def pass_on(self, block: Tensor, step: int) -> tuple[Tensor, Transfer]:
        """Start sending this step's block, and receiving the one for the next step. The last step's goes home."""
        incoming = block.new_empty((2, self._lengths[(step + 1) % len(self._lengths)], *block.shape[2:]))
        return incoming, self._comm.post({self._next: block}, {self._previous: incoming})


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: Ring, scale: float, backend: str, memo: Memo | None
    ) -> Tensor:
        def go_round() -> tuple[Tensor, Tensor]:
            out, lse = empty_softmax(q)
            for block, spans in ring.steps(k, v):
                if spans is not None:
                    attention_forward_into(q, *block, spans, scale, backend, out, lse)
            return out.to(q.dtype), lse

        out, lse = recalled(memo, go_round)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.ring, ctx.settings = ring, (scale, backend)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        dout, dq = dout.contiguous(), zero_gradient(q)
        # A block's fp32 gradient follows it round one step behind, so it too travels during the compute.
        arriving, transfer = None, Transfer([])
        for step, (block, spans) in enumerate(ctx.ring.steps(k, v)):
            dblock = zero_gradient(block)
            if spans is not None:
                attention_backward_into(q, *block, spans, *ctx.settings, dout, out, lse, dq, dblock[0], dblock[1])
            transfer.wait()
            if arriving is not None:
                dblock += arriving
            arriving, transfer = ctx.ring.pass_on(dblock, step)
        transfer.wait()
        assert arriving is not None
        return dq.to(q.dtype), *arriving.to(k.dtype), None, None, None, None

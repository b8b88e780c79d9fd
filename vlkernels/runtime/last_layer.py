"""The tokens that the last layer needs: those whose hidden states are read. The others only give keys and values."""

import numpy as np
from torch import Tensor

from vlkernels.distributed.attention import LocalAttention, ShardedAttention
from vlkernels.layout.rules import MAX_LAST_LAYER_SHARE
from vlkernels.layout.spans import Ints
from vlkernels.ops.attention import checked_inputs
from vlkernels.ops.attention.memo import Memo
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.packing.pack import NO_ROW
from vlkernels.packing.shard import Shard

_SHORTEST_SKIP = 64  # tokens in a run that is left out; many short runs would cut attention into slivers


def needed_tokens(shard: Shard, requested: Ints) -> Ints | None:
    """Return ascending indexes into the pack, equal on all ranks, or None if leaving the others out would not pay."""
    is_needed = np.zeros(len(shard.owners), dtype=bool)
    is_needed[requested[requested != NO_ROW]] = True
    skips = np.flatnonzero(np.diff(is_needed, prepend=True, append=True)).reshape(-1, 2)  # start and stop of each
    for start, stop in skips[np.diff(skips)[:, 0] < min(_SHORTEST_SKIP, len(is_needed) // 8)]:
        is_needed[start:stop] = True
    # A rank without tokens would give its parameters no gradient, and DDP would wait for one.
    ranks, first_tokens = np.unique(shard.owners, return_index=True)
    is_needed[first_tokens[~np.isin(ranks, shard.owners[is_needed])]] = True
    return np.flatnonzero(is_needed) if is_needed.sum() < MAX_LAST_LAYER_SHARE * len(is_needed) else None


class NeededTokens:
    """One rank's part of `needed_tokens`, with an attention in which only they are queries."""

    def __init__(self, shard: Shard, tokens: Ints, attention: LocalAttention | ShardedAttention) -> None:
        is_needed = np.isin(shard.rows, tokens)
        self._attention, self._backend = attention, shard.backend
        self._narrow = RowMap(np.flatnonzero(is_needed), len(is_needed), shard.device)
        self._widen = RowMap(np.where(is_needed, np.cumsum(is_needed) - 1, NO_ROW), int(is_needed.sum()), shard.device)

    def narrow(self, values: Tensor) -> Tensor:
        """Take [the rank's tokens, width] to [needed tokens, width]."""
        return place_rows(values, self._narrow, self._backend)

    def widen(self, values: Tensor) -> Tensor:
        """Undo `narrow`, with zeros at the tokens that were left out."""
        return place_rows(values, self._widen, self._backend)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, memo: Memo | None) -> Tensor:
        """Do as `Job.attend` with a positive scale, but q and the result have only the needed tokens."""
        _, k, v, scale = checked_inputs(k, k, v, scale, self._backend)
        return self._attention(q.to(k.dtype), k, v, scale, self._backend, memo)

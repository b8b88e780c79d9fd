"""The rows whose hidden states a request reads. In the last layer the others only give their keys and values."""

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

_SHORTEST_RUN = 64  # for each run of dead rows: many short ones would cut attention into slivers


def live_rows(shard: Shard, asked: Ints) -> Ints | None:
    """Ascending rows of the pack, the same on every rank. None where leaving the others out would not pay."""
    is_live = np.zeros(len(shard.owners), dtype=bool)
    is_live[asked[asked != NO_ROW]] = True
    edges = np.flatnonzero(np.diff(is_live, prepend=True, append=True)).reshape(-1, 2)
    for start, stop in edges[np.diff(edges)[:, 0] < min(_SHORTEST_RUN, len(is_live) // 8)]:
        is_live[start:stop] = True
    # A rank without rows would give its parameters no gradient, and DDP would wait for one.
    ranks, firsts = np.unique(shard.owners, return_index=True)
    is_live[firsts[~np.isin(ranks, shard.owners[is_live])]] = True
    return np.flatnonzero(is_live) if is_live.sum() < MAX_LAST_LAYER_SHARE * len(is_live) else None


class LiveRows:
    def __init__(self, shard: Shard, rows: Ints, attention: LocalAttention | ShardedAttention) -> None:
        is_live = np.isin(shard.rows, rows)
        self._attention, self._backend = attention, shard.backend
        self._narrow = RowMap(np.flatnonzero(is_live), len(is_live), shard.device)
        self._widen = RowMap(np.where(is_live, np.cumsum(is_live) - 1, NO_ROW), int(is_live.sum()), shard.device)

    def narrow(self, per_token: Tensor) -> Tensor:
        """[shard.rows, width] -> [live, width]"""
        return place_rows(per_token, self._narrow, self._backend)

    def widen(self, per_live: Tensor) -> Tensor:
        """The other way, with zeros at the dead rows."""
        return place_rows(per_live, self._widen, self._backend)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, memo: Memo | None) -> Tensor:
        """As `Job.attend` with a positive scale, but q and the result have the live rows alone."""
        _, k, v, scale = checked_inputs(k, k, v, scale, self._backend)
        return self._attention(q.to(k.dtype), k, v, scale, self._backend, memo)

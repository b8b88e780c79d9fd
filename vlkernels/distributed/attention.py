"""Attention over a partitioned pack: all-to-all within groups of ranks, and a ring across the groups."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vlkernels.distributed.all_to_all import UlyssesGroup, best_ulysses_size, check_ulysses_size
from vlkernels.distributed.communicator import Communicator, GroupOrMesh
from vlkernels.distributed.consistency import RankReport, check_ranks, nodes_of
from vlkernels.distributed.ring import Ring
from vlkernels.layout.mask import Mask, spans_of
from vlkernels.layout.partition import Partition, owners_of
from vlkernels.layout.queries import spans_for_queries
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import cpu_table
from vlkernels.ops.attention import attention, checked_inputs
from vlkernels.ops.attention.memo import Memo, attention_with_memo


class ShardedAttention:
    """One rank's part of the attention over one pack. Built once and used by every layer."""

    def __init__(
        self,
        partition: Partition,
        comm: Communicator,
        ulysses_size: int,
        device: torch.device,
        queries: Ints | None = None,
    ) -> None:
        owners = owners_of(partition)
        members = range(comm.rank % ulysses_size, comm.size, ulysses_size)  # of this rank's ring
        groups = owners // ulysses_size  # [tokens] the Ulysses group of each
        shards = [np.flatnonzero(groups == group) for group in range(len(members))]
        ours = None if queries is None else queries[groups[queries] == comm.rank // ulysses_size]
        self._ring = Ring(comm, members, shards, spans_of(partition.mask), ours)
        self._keys = self._queries = UlyssesGroup(comm, ulysses_size, owners, device) if ulysses_size > 1 else None
        if self._keys and queries is not None:
            self._queries = UlyssesGroup(comm, ulysses_size, owners[queries], device)

    @torch.compiler.disable
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, backend: str, memo: Memo | None = None) -> Tensor:
        if self._keys is None or self._queries is None:
            return self._ring.attend(q, k, v, scale, backend, memo)
        if self._queries is self._keys:
            q, k, v = self._keys.split_heads([q, k, v], backend)
        else:  # they are of other tokens, and so travel apart
            (q,), (k, v) = self._queries.split_heads([q], backend), self._keys.split_heads([k, v], backend)
        return self._queries.join_heads(self._ring.attend(q, k, v, scale, backend, memo), backend)


class LocalAttention:
    def __init__(self, mask: Mask, queries: Ints | None) -> None:
        self._table = mask._table
        if queries is not None:
            self._table = cpu_table(spans_for_queries(spans_of(mask), queries, np.arange(mask.tokens)))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, backend: str, memo: Memo | None = None) -> Tensor:
        return attention_with_memo(q, k, v, self._table, scale, backend, memo)


def pack_attention(
    partition: Partition,
    comm: Communicator | None,
    heads: int,
    kv_heads: int,
    all_to_all: int | None,
    device: torch.device,
    queries: Ints | None = None,
) -> LocalAttention | ShardedAttention:
    """Build this rank's attention over a pack, for checked inputs. The first one in a group runs a collective.

    With `queries`, which are ascending indexes into the pack, q and the output have only the rank's share of those.
    """
    if comm is None or comm.size == 1:
        return LocalAttention(partition.mask, queries)
    picked = best_ulysses_size(nodes_of(comm), heads, kv_heads)
    return ShardedAttention(partition, comm, all_to_all or picked, device, queries)


_schedules: WeakKeyDictionary[Partition, dict[Hashable, LocalAttention | ShardedAttention]] = WeakKeyDictionary()


@torch.compiler.disable
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    partition: Partition,
    group: GroupOrMesh | None = None,
    scale: float | None = None,
    backend: str = "auto",
    *,
    all_to_all: int | None = None,
    check: bool = True,
) -> Tensor:
    """Run `attention` over a pack that is spread across ranks. Every rank of the group calls it, and its backward.

    Args:
        q, k, v: [tokens, heads, dim] of this rank's tokens, those at `partition.indices(rank)`. There may be none.
        partition: the same on every rank.
        group: a process group or one-dimensional DeviceMesh; None is the default group.
        scale, backend: as for `attention`.
        all_to_all: how many consecutive ranks trade heads for tokens; the ring runs across such sets. 1 is the
            plain ring and the group's size is plain Ulysses. None picks the size that sends least within a node.
        check: compare the ranks' arguments in one small collective, so that a mistake raises on every rank. It
            makes the CPU wait for the GPU; turn it off for the later layers of a model.

    Returns:
        The output for this rank's tokens.
    """
    if group is None and not dist.is_initialized() and getattr(partition, "world_size", None) == 1:
        return attention(q, k, v, partition.mask, scale, backend)
    comm = Communicator(group)
    try:
        q, k, v, scale = checked_inputs(q, k, v, scale, backend)
        _check_shard(len(q), partition, comm)
        if all_to_all is not None:
            check_ulysses_size(all_to_all, comm.size, q.shape[1], k.shape[1])
    except (TypeError, ValueError) as error:
        if check:
            check_ranks(comm, error)
        raise
    if check:
        needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
        must_match = {
            "masks": spans_of(partition.mask),
            "heads, head sizes or dtypes": (q.shape[1:], k.shape[1:], q.dtype),
            "scale or all_to_all arguments": (scale, all_to_all),
            "needs for gradients": needs_gradient,
        }
        check_ranks(comm, RankReport(must_match))

    heads = q.shape[1], k.shape[1]
    known, key = _schedules.setdefault(partition, {}), (comm.group, heads, all_to_all, q.device, type(q))
    if key not in known:
        known[key] = pack_attention(partition, comm, *heads, all_to_all, q.device)
    return known[key](q, k, v, scale, backend)


def _check_shard(tokens: int, partition: Partition, comm: Communicator) -> None:
    if not isinstance(partition, Partition):
        raise TypeError(f"expected the result of vlkernels.partition(mask, world_size), got {type(partition).__name__}")
    if partition.world_size != comm.size:
        raise ValueError(
            f"the partition is over {partition.world_size} ranks, but the group has {comm.size}; "
            "build it with the group's size"
        )
    expected = np.count_nonzero(owners_of(partition) == comm.rank)
    if tokens != expected:
        raise ValueError(
            f"rank {comm.rank} holds {expected} of the partition's {partition.mask.tokens} tokens, but q, k and v "
            f"have {tokens}; pass their rows at partition.indices({comm.rank})"
        )

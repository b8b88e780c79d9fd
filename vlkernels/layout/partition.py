"""Which rank holds which token of a pack."""

import heapq
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlkernels.layout.limits import MAX_RANKS, whole_number
from vlkernels.layout.mask import Mask, spans_of
from vlkernels.layout.spans import Ints, enumerate_runs, keys_per_query, offsets_of

_EVEN_ENOUGH = 1.005  # the busiest rank's work over the mean


class Partition:
    """A pack split over ranks without padding. Made by `vlkernels.partition`."""

    def __init__(self, mask: Mask, world_size: int, owners: Ints) -> None:
        self.mask = mask
        self.world_size = world_size
        self._owners = owners  # [tokens] the rank of each

    def indices(self, rank: int) -> Tensor:
        """Return the rank's positions in the pack: ascending, int64, on the CPU."""
        rank = whole_number(rank, "rank", least=0)
        if rank >= self.world_size:
            raise ValueError(
                f"rank {rank} is not in a partition over {self.world_size} ranks; use the rank in the group"
            )
        return torch.from_numpy(np.flatnonzero(self._owners == rank))

    def __repr__(self) -> str:
        return f"Partition(tokens={self.mask.tokens}, world_size={self.world_size})"


def partition(mask: Mask, world_size: int) -> Partition:
    """Split a pack over `world_size` ranks, evenly in tokens and in attention work. Nothing is communicated.

    Each segment is cut into `2 * world_size` pieces, and rank r gets the r-th from each end. With lengths that divide,
    that is Megatron's layout. Token counts differ by at most 1. Segments too short to matter are joined before they are
    cut, or placed whole, so that a rank's tokens stay in few pieces. The limit is 4,096 ranks.
    """
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask must be a vlkernels.Mask, got {type(mask).__name__}; build one with Mask.causal(lengths)"
        )
    world_size = whole_number(world_size, "world_size", least=1, most=MAX_RANKS)
    if world_size == 1 or mask.tokens == 0:
        return Partition(mask, world_size, np.zeros(mask.tokens, dtype=np.int64))

    spans = spans_of(mask)
    work = keys_per_query(spans, mask.tokens)
    tried = []
    for owners in _candidate_owners(spans, work, world_size):
        tried.append((np.bincount(owners, work).max() * world_size / work.sum(), owners))
        if tried[-1][0] <= _EVEN_ENOUGH:
            break
    return Partition(mask, world_size, min(tried, key=lambda attempt: attempt[0])[1])


def owners_of(partition: Partition) -> Ints:
    return partition._owners


def _candidate_owners(spans: Ints, work: Ints, world_size: int) -> Iterator[Ints]:
    """Yield each token's rank by several strategies, those with the fewest pieces first.

    Sixteen short completions zigzagged one by one would leave each rank 32 slivers, and each sliver would take a
    whole tile through the prompt. Joined into one run they leave it two pieces, and are nearly as even.
    """
    lengths = spans[:, 1] - spans[:, 0]
    is_leaf = spans[:, 3] == spans[:, 1]  # seen by no other segment
    short = (work.sum() / world_size / 100) ** 0.5  # a segment's attention to itself is then 1% of a rank's work
    for longest in (short, short / 4):  # join neighbouring short leaves
        joins = is_leaf & (lengths <= longest)
        starts = np.flatnonzero(np.concatenate([[True], ~(joins[1:] & joins[:-1])]))
        yield _zigzag(np.add.reduceat(lengths, starts), world_size)
    yield _short_ones_whole(lengths, is_leaf & (lengths * world_size * 8 <= len(work)), work, world_size)
    yield _zigzag(lengths, world_size)


def _short_ones_whole(lengths: Ints, is_short: NDArray[np.bool_], work: Ints, world_size: int) -> Ints:
    """Zigzag the long segments. Give each short one, longest first, to the least busy rank that still has room."""
    owners = np.empty(len(work), dtype=np.int64)
    in_long = np.repeat(~is_short, lengths)
    owners[in_long] = _zigzag(lengths[~is_short], world_size)
    quota = len(work) // world_size + (np.arange(world_size) < len(work) % world_size)
    room = quota - np.bincount(owners[in_long], minlength=world_size)
    loads = np.bincount(owners[in_long], work[in_long], minlength=world_size)
    ranks = sorted((loads[rank], rank) for rank in range(world_size) if room[rank])
    bounds, work_before = offsets_of(lengths), offsets_of(work)
    for segment in np.flatnonzero(is_short)[np.argsort(-lengths[is_short], kind="stable")]:
        start = bounds[segment]
        while start < bounds[segment + 1]:
            load, rank = heapq.heappop(ranks)
            stop = min(bounds[segment + 1], start + room[rank])
            owners[start:stop] = rank
            room[rank] -= stop - start
            if room[rank]:
                heapq.heappush(ranks, (load + work_before[stop] - work_before[start], rank))
            start = stop
    return owners


def _zigzag(lengths: Ints, world_size: int) -> Ints:
    """Cut each run into 2 * world_size pieces and give rank r the r-th from each end."""
    run, turn = enumerate_runs(np.minimum(lengths, world_size))
    rank = ((np.cumsum(lengths) - lengths)[run] + turn) % world_size  # the ranks with the fewest tokens come first
    share = lengths[run] // world_size + (turn < lengths[run] % world_size)
    early = (share + run % 2) // 2  # an odd token goes early and late in turn
    order = np.lexsort((np.concatenate([rank, 2 * world_size - 1 - rank]), np.tile(run, 2)))
    return np.repeat(np.tile(rank, 2)[order], np.concatenate([early, share - early])[order])


def spans_within(spans: Ints, tokens: Ints) -> Ints:
    """Return the mask among some of its tokens, in their local numbering."""
    local = np.concatenate([np.searchsorted(tokens, spans[:, :4]), spans[:, 4:]], axis=1)
    return local[local[:, 1] > local[:, 0]]


def spans_between(spans: Ints, queries: Ints, keys: Ints) -> Ints:
    """Return what some queries see of other tokens' keys, as rectangles in their local numberings."""
    k_start, _, q_start, q_stop, causal = spans[np.searchsorted(spans[:, 1], keys, side="right")].T
    bounds = np.searchsorted(queries, np.stack([q_start + causal * (keys - k_start), q_stop], axis=1))
    bounds[bounds[:, 0] == bounds[:, 1]] = 0
    cuts = np.flatnonzero(np.diff(bounds, axis=0, prepend=-1, append=-1).any(axis=1))
    rectangles = [(start, stop, *bounds[start], 0) for start, stop in pairwise(cuts)]
    return np.array(rectangles, dtype=np.int64).reshape(-1, 5)

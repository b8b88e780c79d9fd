"""Making packs of even size, where whole groups would leave a pipeline or the other ranks idle.

Under FSDP2 or expert parallelism, each pack takes as long as the longest that runs beside it. A pipeline is idle for
one pack in each stage but one. Smaller or evener packs waste less of that time, and run their prompts more often.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vlkernels.training.balancing import WORTH_SPLITTING, Workload
from vlkernels.training.capacity import Capacity, Cut, rows_of
from vlkernels.training.dispatching import Rows, rows_by_key
from vlkernels.training.prefixes import Prefixes
from vlkernels.training.schedule import RankPacks, Schedule

_MORE_PACKS = 1.3  # the factor from one count of packs that is tried to the next
_TRIES = 2  # how many of the most promising counts are worked out


class Packing(NamedTuple):
    """A rank's packs, and the micro-batches that they refer to."""

    cuts: list[Cut]
    batches: list[Rows]


def evened(joined: Packing, capacity: Capacity, schedule: Schedule, sums_rows: bool, may_cache: bool) -> Packing:
    """Return `joined`, or on all ranks equally many packs of even size if the step is faster so.

    Args:
        sums_rows: whether the loss is a sum over rows, so that a pack can take any of them as its micro-batch.
        may_cache: whether gradient caching may part the rows of a micro-batch instead.
    """
    prefixes, rows = capacity.prefixes, [[row] for batch in joined.batches for row in batch]
    unshared = RankPacks(sorted((int(prefixes.lengths[batch].sum()) for batch in joined.batches), reverse=True))
    longest_first = joined._replace(cuts=_longest_first(joined.cuts, prefixes))
    mine = capacity.sizes(joined.cuts), capacity.sizes(longest_first.cuts), unshared, len(rows)
    as_joined, as_sorted, as_stock, row_counts = zip(*schedule.gather(mine), strict=True)
    if schedule.duration(as_sorted) < schedule.duration(as_joined):
        joined, as_joined = longest_first, as_sorted
    whole, busiest = schedule.duration(as_joined), max(sum(sizes.packs) for sizes in as_joined)
    ideal_stock = sum(sum(sizes.packs) for sizes in as_stock) / len(as_stock)
    best, least = joined, whole / WORTH_SPLITTING if whole < ideal_stock else whole
    if least <= busiest:
        return joined

    largest = max(size for sizes in as_joined for size in sizes.packs)
    max_tokens = capacity.max_tokens if capacity.has_max_tokens else largest

    def duration(packing: Packing) -> float:
        sizes = capacity.sizes(packing.cuts)
        # No pack may be longer than one that this rank would have to run anyway.
        fits = max(sizes.packs, default=0) <= max([max_tokens, *capacity.sizes(joined.cuts).packs])
        everyone = schedule.gather(sizes if fits and all(capacity.has_room_for(c.rows) for c in packing.cuts) else None)
        return math.inf if None in everyone else schedule.duration(everyone)

    ways: list[tuple[Sequence[Rows], Callable[[list[list[int]]], Packing], int]] = []
    if sums_rows:
        ways.append((rows, lambda packs: _as_micro_batches(rows, packs), max(row_counts)))
    else:
        most_batches = max(len(sizes.packs) for sizes in as_stock)
        ways.append((joined.batches, lambda packs: _joined(joined.batches, packs), most_batches))
        if may_cache and any(sizes.cached for sizes in as_joined):
            ways.append((rows, lambda packs: _cached(rows, packs, joined.batches), max(row_counts)))
    for items, packing_of, most_items in ways:
        workload, tried = _workload(items, prefixes), 0
        for count in _promising_counts(workload, math.ceil(busiest / max(max_tokens, largest)), most_items, schedule):
            if tried < _TRIES or count == most_items:  # with the most, each item is alone, as in the trainer's own step
                packing = packing_of(_spread(workload, count))
                if (tokens := duration(packing)) < least:
                    best, least = packing, tokens
                tried += math.isfinite(tokens)
    return best


def _promising_counts(workload: Workload, fewest: int, most: int, schedule: Schedule) -> list[int]:
    """List counts of packs from `fewest` to `most`, by the step's duration if the packs came out perfectly even."""
    counts = [min(fewest, most)]
    while counts[-1] < most:
        counts.append(min(max(counts[-1] + 1, int(counts[-1] * _MORE_PACKS)), most))

    def duration(count: int) -> float:
        total = workload.loads(workload.in_runs(count), count).sum()
        return total + (schedule.stages - 1) * max(total / count, workload.lengths.max(initial=0))

    slowest = np.max(schedule.gather([duration(count) for count in counts]), axis=0)
    return [counts[index] for index in np.argsort(slowest, kind="stable")]


def _workload(items: Sequence[Rows], prefixes: Prefixes) -> Workload:
    """Count each item with the group of its first row. Its other groups' prompts are tokens of its own."""
    groups, own = np.zeros((2, len(items)), dtype=np.int64)
    members = rows_by_key([prefixes.groups[item[0]] for item in items])
    prompts = np.array([prefixes.common_tokens([items[index][0] for index in group]) for group in members], np.int64)
    for number, group in enumerate(members):
        groups[group] = number
        own[group] = [max(prefixes.pack_tokens(items[index]) - prompts[number], 1) for index in group]
    return Workload(groups, own, prompts)


def _spread(workload: Workload, count: int) -> list[list[int]]:
    """Return the items of each of at most `count` packs, the longest pack first."""
    if count >= len(workload.own):
        return [[item] for item in np.argsort(-workload.lengths, kind="stable").tolist()]
    place = workload.balanced(workload.in_runs(count), count)
    packs = [
        np.flatnonzero(place == pack).tolist() for pack in np.argsort(-workload.loads(place, count), kind="stable")
    ]
    return [pack for pack in packs if pack]


def _joined(batches: list[Rows], packs: list[list[int]]) -> Packing:
    return Packing([Cut(rows_of(batches, pack), pack) for pack in packs], batches)


def _as_micro_batches(rows: Sequence[Rows], packs: list[list[int]]) -> Packing:
    return _joined([rows_of(rows, pack) for pack in packs], [[index] for index in range(len(packs))])


def _cached(rows: Sequence[Rows], packs: list[list[int]], batches: list[Rows]) -> Packing:
    """The first pack computes all the losses, and the others go through the gradient cache."""
    cuts = [Cut(rows_of(rows, pack), [] if index else [*range(len(batches))]) for index, pack in enumerate(packs)]
    return Packing(cuts, batches)


def _longest_first(cuts: list[Cut], prefixes: Prefixes) -> list[Cut]:
    """Sort packs so that long ones meet on all ranks. One that computes others' losses is longer, and stays before."""
    return sorted(cuts, key=lambda cut: -prefixes.pack_tokens(cut.rows))

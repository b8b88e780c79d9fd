"""Joining micro-batches into packs so that the most is shared: `join_groups`, or `join_in_lockstep`."""

from collections.abc import Callable, Sequence

import numpy as np

from vlkernels.training.balancing import WORTH_CUTTING
from vlkernels.training.capacity import Capacity, Cut, rows_of
from vlkernels.training.dispatching import Rows
from vlkernels.training.prefixes import Prefixes
from vlkernels.training.schedule import FORWARD_SHARE, Schedule


def join_groups(batches: Sequence[Rows], capacity: Capacity, may_cache_gradients: bool) -> list[Cut]:
    """Make a pack of each set of micro-batches that groups link, or as few as fit."""
    cuts = []
    for linked in _linked_sets(batches, capacity.prefixes):
        joined = _join_linked(linked, batches, capacity)
        by_group = _split_by_group(linked, batches, capacity) if may_cache_gradients else []
        cuts += by_group if len(by_group) > 1 and _is_worth_caching(by_group, joined, capacity) else joined
    return cuts


def join_in_lockstep(batches: Sequence[Rows], capacity: Capacity, schedule: Schedule) -> list[Cut]:
    """Join consecutive micro-batches, the same ones on all ranks.

    A pack ends at the first place that splits no group on any rank, or else where it is full on one. It ends sooner if
    that fills a pipeline so much better that the step is faster.
    """
    count, groups = len(batches), [capacity.prefixes.groups[rows].tolist() for rows in batches]
    last_use = {group: index for index, used in enumerate(groups) for group in used}
    needed_until = np.maximum.accumulate([max(last_use[group] for group in used) for used in groups] or [0])
    ends_groups = needed_until[:count] == np.arange(count)  # whether no group goes on after each micro-batch

    full_at, stop = [], 0  # where a pack that starts at each micro-batch must stop
    for start in range(count):
        # The end of a longer run holds for this one only if what is left of it may still be joined.
        stop = stop if stop > start + 1 and capacity.joins(batches[start:stop]) else start + 1
        while stop < count and capacity.joins(batches[start : stop + 1]):
            stop += 1
        full_at.append(stop)
    full_at, ends_groups = np.min(schedule.gather(np.array([full_at, ends_groups], dtype=np.int64)), axis=0).tolist()

    def cuts_of_at_most(micro_batches: int) -> list[Cut]:
        cuts, start = [], 0
        while start < count:
            full = min(full_at[start], start + micro_batches)
            stop = next((index + 1 for index in range(start, full) if ends_groups[index]), full)
            cuts.append(Cut(rows_of(batches, range(start, stop)), [*range(start, stop)]))
            start = stop
        return cuts

    options = [cuts_of_at_most(count)]
    if schedule.stages == 1 or not count:
        return options[0]
    while (longest := max(len(cut.micro_batches) for cut in options[-1])) > 1:
        options.append(cuts_of_at_most((longest + 1) // 2))
    by_option = zip(*schedule.gather([capacity.sizes(cuts) for cuts in options]), strict=True)
    return options[int(np.argmin([schedule.duration(everyone) for everyone in by_option]))]


def _join_linked(linked: list[int], batches: Sequence[Rows], capacity: Capacity) -> list[Cut]:
    """Join whole micro-batches that have groups in common, as many at a time as fit."""
    runs = [sorted(run) for run in _greedy_runs(linked, batches, capacity.joins)]
    return [Cut(rows_of(batches, run), run) for run in runs]


def _split_by_group(linked: list[int], batches: Sequence[Rows], capacity: Capacity) -> list[Cut]:
    """Take the micro-batches apart, and pack as many whole groups at a time as fit. This needs gradient caching.

    The first pack computes all the losses. It is the largest, since it alone runs only once.
    """
    prefixes = capacity.prefixes
    groups: dict[int, list[Rows]] = {}  # each with its rows, one to a list
    for row in sorted(rows_of(batches, linked), key=prefixes.places.__getitem__):
        groups.setdefault(prefixes.groups[row], []).append([row])
    pieces = [piece for group in groups.values() for piece in _merged(group, capacity.joins)]
    first, *others = sorted(_merged(pieces, capacity.fits), key=prefixes.pack_tokens, reverse=True)
    return [Cut(first, sorted(linked)), *(Cut(rows, []) for rows in others)]


def _is_worth_caching(by_group: list[Cut], joined: list[Cut], capacity: Capacity) -> bool:
    """Choose by memory where the joined micro-batches do not fit, and otherwise by time."""
    sizes = [capacity.prefixes.pack_tokens(cut.rows) for cut in by_group]
    joined_sizes = [capacity.prefixes.pack_tokens(cut.rows) for cut in joined]
    fits, joined_fits = (all(capacity.fits([cut.rows]) for cut in cuts) for cuts in (by_group, joined))
    if not joined_fits and (fits or WORTH_CUTTING * max(sizes) < max(joined_sizes)):
        return True
    return sum(sizes) + FORWARD_SHARE * sum(sizes[1:]) < sum(joined_sizes)


def _linked_sets(batches: Sequence[Rows], prefixes: Prefixes) -> list[list[int]]:
    """Find the sets of micro-batches that groups link. In each, those with the same groups are neighbours."""
    sets: list[tuple[set[int], Rows]] = []
    for index, rows in enumerate(batches):
        groups, members = set(prefixes.groups[rows].tolist()), [index]
        for other in [other for other in sets if other[0] & groups]:
            sets.remove(other)
            groups, members = groups | other[0], members + other[1]
        sets.append((groups, members))

    def place(index: int) -> tuple[Rows, int]:
        return np.unique(prefixes.groups[batches[index]]).tolist(), prefixes.places[batches[index]].min()

    return [sorted(members, key=place) for members in sorted((members for _, members in sets), key=min)]


def _greedy_runs(
    indexes: Sequence[int], parts: Sequence[Rows], joins: Callable[[Sequence[Rows]], bool]
) -> list[list[int]]:
    """Split `indexes` into consecutive runs, each as long as its `parts` may be joined."""
    runs: list[list[int]] = []
    for index in indexes:
        if runs and joins([parts[member] for member in (*runs[-1], index)]):
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs


def _merged(parts: Sequence[Rows], joins: Callable[[Sequence[Rows]], bool]) -> list[Rows]:
    return [rows_of(parts, run) for run in _greedy_runs(range(len(parts)), parts, joins)]

"""Dispatching groups to data-parallel ranks, balanced by the tokens that are left after sharing.

A row is one sequence of the trainer's batch, known by its index. Groups stay whole unless splitting is faster.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from vlkernels.layout.spans import Ints
from vlkernels.training.balancing import EVEN, NO_LIMITS, WORTH_SPLITTING, PackLimits, Workload

Rows = list[int]
Cost = Callable[[Rows], int]


class RowInfo(NamedTuple):
    """What `dispatch` needs to know of a sequence."""

    step: int  # the optimizer step that it belongs to
    group: Hashable
    prompt_length: int
    length: int
    micro_batch: Hashable | None = None  # set for all rows if the loss depends on which meet in a micro-batch


def dispatch(
    batch: Sequence[RowInfo], ranks: int, equal_rows: bool = False, limits: PackLimits = NO_LIMITS
) -> list[Rows]:
    """Return each rank's rows, one step after another. No row leaves its step, or its micro-batch if it names one."""
    assigned: list[Rows] = [[] for _ in range(ranks)]
    for rows in rows_by_key([info.step for info in batch]):
        step = [batch[row] for row in rows]
        _, groups, prompt_lengths, lengths, micro_batches = zip(*step, strict=True)
        if micro_batches[0] is None:
            shares = assign_groups(groups, prompt_lengths, lengths, ranks, equal_rows, limits)
        else:
            shares = _assign_micro_batches(step, ranks, limits)
        for mine, share in zip(assigned, shares, strict=True):
            mine += [rows[index] for index in share]
    return assigned


def slowest_ranks(batch: Sequence[RowInfo], by_rank: Sequence[Rows], limits: PackLimits) -> list[tuple[float, int]]:
    """For each step, count the most tokens that a rank runs, with sharing and without."""
    places, counts = _places(by_rank), []
    for rows in rows_by_key([info.step for info in batch]):
        _, groups, prompt_lengths, lengths, _ = zip(*(batch[row] for row in rows), strict=True)
        loads = _workload(groups, prompt_lengths, lengths, len(by_rank), limits).loads(places[rows], len(by_rank))
        counts.append((loads.max(), int(np.bincount(places[rows], lengths).max())))
    return counts


def micro_batches_by_group(groups: Sequence[Hashable], sizes: Sequence[int], capacity: int) -> list[Rows]:
    """Split rows into micro-batches whose `sizes` sum to at most `capacity`, or that have one row.

    Each has whole groups or a part of only one, so none ties a large group to another, and small groups still fill a
    pack together. These are not the trainer's own micro-batches, so the loss must be a sum over rows.
    """
    batches: list[Rows] = []
    room = 0
    for rows in rows_by_key(groups):
        total = sum(sizes[row] for row in rows)
        if total > room:
            room = 0
        for row in rows:
            if sizes[row] > room:
                batches.append([])
                room = capacity
            batches[-1].append(row)
            room -= sizes[row]
        if total > capacity:
            room = 0
    return batches


def rows_by_key(keys: Sequence[Hashable]) -> list[Rows]:
    """List the rows that have each distinct key, in the order in which the keys first appear."""
    members: dict[Hashable, Rows] = {}
    for row, key in enumerate(keys.tolist() if hasattr(keys, "tolist") else keys):  # tensors hash by identity
        members.setdefault(key, []).append(row)
    return list(members.values())


def assign_groups(
    groups: Sequence[Hashable],
    prompt_lengths: Sequence[int],
    lengths: Sequence[int],
    ranks: int,
    equal_rows: bool = False,
    limits: PackLimits = NO_LIMITS,
) -> list[Rows]:
    """Return each rank's rows, with a group's side by side. Together they are a permutation. Nothing is communicated.

    A group is split if a rank would otherwise have no row, to make the counts equal, or if the slowest rank then has
    clearly fewer tokens, as with short prompts and long completions.

    Args:
        groups: for each row, anything that is equal within its group, such as the prompt's id. Sizes may differ.
        prompt_lengths: for each row, the tokens that it has in common with its group.
        lengths: for each row, all its tokens.
        equal_rows: give every rank the same number of rows, for a trainer that cuts the batch into equal parts.
        limits: those of an earlier step's plan, by which a long group runs its prompt in several packs.
    """
    shared, whole = [int(length) for length in prompt_lengths], [int(length) for length in lengths]
    if not len(groups) == len(shared) == len(whole):
        raise ValueError(
            f"got {len(groups)} groups, {len(shared)} prompt lengths and {len(whole)} lengths; give one of each per row"
        )

    if equal_rows and len(whole) % ranks:
        raise ValueError(f"{len(whole)} rows cannot be shared equally by {ranks} ranks; pad the batch or drop rows")
    if not whole:
        return [[] for _ in range(ranks)]

    workload, pieces = _workload(groups, shared, whole, ranks, limits), rows_by_key(groups)
    place = _places(_whole_groups(pieces, workload, ranks, equal_rows))
    slowest = workload.loads(place, ranks).max()
    split = workload.balanced(place, ranks, equal_rows)
    if workload.loads(split, ranks).max() * (WORTH_SPLITTING if slowest < sum(whole) / ranks else EVEN) < slowest:
        place = split
    return [[row for rows in pieces for row in rows if place[row] == rank] for rank in range(ranks)]


def _workload(
    groups: Sequence[Hashable], prompt_lengths: Sequence[int], lengths: Sequence[int], ranks: int, limits: PackLimits
) -> Workload:
    """Describe the rows. Under a pipeline, take the length of a pack at which an even share would be fastest."""
    members, shared = rows_by_key(groups), np.array(prompt_lengths)
    workload = Workload(
        _places(members), np.array(lengths) - shared, np.array([shared[rows].max() for rows in members]), limits
    )
    if limits.stages == 1:
        return workload

    def duration(option: Workload) -> float:
        return option.total / ranks + (limits.stages - 1) * option.limits.max_tokens

    sizes = np.geomspace(max(lengths), max(*lengths, min(limits.max_tokens, workload.total / ranks)), num=12)
    return min((replace(workload, limits=limits._replace(max_tokens=size)) for size in sizes), key=duration)


def _places(parts: Sequence[Rows]) -> Ints:
    """Return the part that each row is in, for parts that are a permutation of the rows."""
    return np.repeat(range(len(parts)), [len(rows) for rows in parts])[np.argsort([*chain(*parts)])]


def _whole_groups(groups: list[Rows], workload: Workload, ranks: int, equal_rows: bool) -> list[Rows]:
    """Split a group only if a rank would otherwise have no row, or to make the counts equal."""

    def cost(rows: Rows) -> int:
        return int(workload.tokens(workload.prompts[workload.groups[rows[0]]], workload.own[rows].sum(), len(rows)))

    pieces, count = list(groups), len(workload.own)
    if equal_rows:
        pieces.sort(key=lambda rows: (-len(rows), -cost(rows)))
        room = count // ranks
        tried = _fill_least_busy(pieces, cost, ranks, room), _fill_rank_by_rank(pieces, ranks, room)
        assigned = min(tried, key=lambda attempt: sum(map(len, attempt)))  # the one that splits fewer groups
    else:
        while len(pieces) < min(ranks, count):
            widest = max(pieces, key=len)
            pieces.remove(widest)
            pieces += [widest[: len(widest) // 2], widest[len(widest) // 2 :]]
        assigned = _fill_least_busy(sorted(pieces, key=cost, reverse=True), cost, ranks, count)
    return [[*chain(*mine)] for mine in assigned]


def _assign_micro_batches(batch: Sequence[RowInfo], ranks: int, limits: PackLimits) -> list[Rows]:
    """Give every rank equally many whole micro-batches. Each follows the group with the most prompt tokens in it."""
    micro_batches = rows_by_key([info.micro_batch for info in batch])
    leaders, lengths = [], []
    for rows in micro_batches:
        members = [batch[row] for row in rows]
        counts, prompts = Counter(one.group for one in members), {one.group: one.prompt_length for one in members}
        leaders.append(max(members, key=lambda one: one.prompt_length * counts[one.group]))
        lengths.append(sum(prompts.values()) + sum(one.length - one.prompt_length for one in members))
    groups, prompt_lengths = [one.group for one in leaders], [one.prompt_length for one in leaders]
    assigned = assign_groups(
        groups, prompt_lengths, lengths, ranks, equal_rows=True, limits=limits._replace(max_sequences=math.inf)
    )
    return [[row for index in indexes for row in micro_batches[index]] for indexes in assigned]


def _fill_least_busy(pieces: list[Rows], cost: Cost, ranks: int, room: int) -> list[list[Rows]]:
    """Give each piece to the least busy rank with room for it. If none has, the emptiest takes what it can."""
    assigned: list[list[Rows]] = [[] for _ in range(ranks)]
    loads, rooms = [0] * ranks, [room] * ranks
    for rows in pieces:
        while rows:
            rank = min(range(ranks), key=lambda rank: (-min(rooms[rank], len(rows)), loads[rank], len(assigned[rank])))
            taken, rows = rows[: rooms[rank]], rows[rooms[rank] :]
            assigned[rank].append(taken)
            loads[rank] += cost(taken)
            rooms[rank] -= len(taken)
    return assigned


def _fill_rank_by_rank(pieces: list[Rows], ranks: int, room: int) -> list[list[Rows]]:
    """Give each rank in turn the groups whose sizes add up nearest to `room`, and then a part of one more."""
    assigned, left = [], list(pieces)
    for _ in range(ranks):
        subsets: dict[int, list[Rows]] = {0: []}  # one for each sum of sizes
        for rows in left:
            for size, subset in list(subsets.items()):
                if size + len(rows) <= room and size + len(rows) not in subsets:
                    subsets[size + len(rows)] = [*subset, rows]
            if room in subsets:
                break
        mine, missing = subsets[max(subsets)], room - max(subsets)
        left = [rows for rows in left if rows not in mine]
        if missing:
            mine, left = [*mine, left[0][:missing]], [left[0][missing:], *left[1:]]
        assigned.append(mine)
    return assigned

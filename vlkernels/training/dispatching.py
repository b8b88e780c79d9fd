"""Dispatching whole groups to data-parallel ranks, balanced by the tokens that are left after sharing.

A row is one sequence of the trainer's batch, known by its index.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

Rows = list[int]
Cost = Callable[[Rows], int]


class RowInfo(NamedTuple):
    """What `dispatch` needs to know of a sequence."""

    step: int  # the optimizer step that it belongs to
    group: Hashable
    prompt_length: int
    length: int
    micro_batch: Hashable | None = None  # set for all rows if the loss depends on which meet in a micro-batch


def dispatch(batch: Sequence[RowInfo], ranks: int, equal_rows: bool = False) -> list[Rows]:
    """Return each rank's rows, one step after another. No row leaves its step, or its micro-batch if it names one."""
    assigned: list[Rows] = [[] for _ in range(ranks)]
    for rows in rows_by_key([info.step for info in batch]):
        step = [batch[row] for row in rows]
        _, groups, prompt_lengths, lengths, micro_batches = zip(*step, strict=True)
        if micro_batches[0] is None:
            shares = assign_groups(groups, prompt_lengths, lengths, ranks, equal_rows)
        else:
            shares = _assign_micro_batches(step, ranks)
        for mine, share in zip(assigned, shares, strict=True):
            mine += [rows[index] for index in share]
    return assigned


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
) -> list[Rows]:
    """Return each rank's rows, with a group's side by side. Together they are a permutation. Nothing is communicated.

    A group is split only if a rank would otherwise have no row, or to make the counts equal.

    Args:
        groups: for each row, anything that is equal within its group, such as the prompt's id. Sizes may differ.
        prompt_lengths: for each row, the tokens that it has in common with its group.
        lengths: for each row, all its tokens.
        equal_rows: give every rank the same number of rows, for a trainer that cuts the batch into equal parts.
    """
    shared, whole = [int(length) for length in prompt_lengths], [int(length) for length in lengths]
    if not len(groups) == len(shared) == len(whole):
        raise ValueError(
            f"got {len(groups)} groups, {len(shared)} prompt lengths and {len(whole)} lengths; give one of each per row"
        )

    def cost(rows: Rows) -> int:
        return max(shared[row] for row in rows) + sum(whole[row] - shared[row] for row in rows)

    pieces = rows_by_key(groups)
    if equal_rows:
        if len(whole) % ranks:
            raise ValueError(f"{len(whole)} rows cannot be shared equally by {ranks} ranks; pad the batch or drop rows")
        pieces.sort(key=lambda rows: (-len(rows), -cost(rows)))
        room = len(whole) // ranks
        tried = _fill_least_busy(pieces, cost, ranks, room), _fill_rank_by_rank(pieces, ranks, room)
        assigned = min(tried, key=lambda attempt: sum(map(len, attempt)))  # the one that splits fewer groups
    else:
        while len(pieces) < min(ranks, len(whole)):
            widest = max(pieces, key=len)
            pieces.remove(widest)
            pieces += [widest[: len(widest) // 2], widest[len(widest) // 2 :]]
        assigned = _fill_least_busy(sorted(pieces, key=cost, reverse=True), cost, ranks, len(whole))
    return [[row for piece in sorted(mine) for row in piece] for mine in assigned]


def _assign_micro_batches(batch: Sequence[RowInfo], ranks: int) -> list[Rows]:
    """Give every rank equally many whole micro-batches. Each follows the group with the most prompt tokens in it."""
    micro_batches = rows_by_key([info.micro_batch for info in batch])
    leaders, lengths = [], []
    for rows in micro_batches:
        members = [batch[row] for row in rows]
        counts, prompts = Counter(one.group for one in members), {one.group: one.prompt_length for one in members}
        leaders.append(max(members, key=lambda one: one.prompt_length * counts[one.group]))
        lengths.append(sum(prompts.values()) + sum(one.length - one.prompt_length for one in members))
    groups, prompt_lengths = [one.group for one in leaders], [one.prompt_length for one in leaders]
    assigned = assign_groups(groups, prompt_lengths, lengths, ranks, equal_rows=True)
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

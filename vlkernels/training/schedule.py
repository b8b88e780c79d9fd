"""Giving whole groups to data-parallel ranks, evenly in the tokens that are left after sharing."""

from collections.abc import Callable, Hashable, Sequence

Rows = list[int]
Cost = Callable[[Rows], int]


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
    """Each rank's rows, with a group's side by side. End to end they are a permutation. Nothing is communicated.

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
        tried = _to_least_busy(pieces, cost, ranks, room), _filling_each(pieces, ranks, room)
        dealt = min(tried, key=lambda attempt: sum(map(len, attempt)))
    else:
        while len(pieces) < min(ranks, len(whole)):
            pieces.remove(widest := max(pieces, key=len))
            pieces += [widest[: len(widest) // 2], widest[len(widest) // 2 :]]
        dealt = _to_least_busy(sorted(pieces, key=cost, reverse=True), cost, ranks, len(whole))
    return [[row for piece in sorted(mine) for row in piece] for mine in dealt]


def assign_micro_batches(
    micro_batches: Sequence[Sequence[int]],
    groups: Sequence[Hashable],
    prompt_lengths: Sequence[int],
    lengths: Sequence[int],
    ranks: int,
) -> list[Rows]:
    """Do as `assign_groups` does, but give every rank equally many whole micro-batches.

    That is for a loss that depends on which rows meet in a micro-batch. Each follows the group that has the most
    prompt tokens in it.
    """
    leaders, shared, whole = [], [], []
    for rows in micro_batches:
        leader = max(rows, key=lambda row: prompt_lengths[row] * sum(groups[other] == groups[row] for other in rows))
        prompts = {groups[row]: prompt_lengths[row] for row in rows}
        leaders.append(groups[leader])
        shared.append(prompt_lengths[leader])
        whole.append(sum(prompts.values()) + sum(lengths[row] - prompt_lengths[row] for row in rows))
    dealt = assign_groups(leaders, shared, whole, ranks, equal_rows=True)
    return [[row for index in indexes for row in micro_batches[index]] for indexes in dealt]


def _to_least_busy(pieces: list[Rows], cost: Cost, ranks: int, room: int) -> list[list[Rows]]:
    """Each goes to the least busy rank that has room for it. If none has, the one with most room takes what it can."""
    dealt: list[list[Rows]] = [[] for _ in range(ranks)]
    loads, rooms = [0] * ranks, [room] * ranks
    for rows in pieces:
        while rows:
            rank = min(range(ranks), key=lambda rank: (-min(rooms[rank], len(rows)), loads[rank], len(dealt[rank])))
            taken, rows = rows[: rooms[rank]], rows[rooms[rank] :]
            dealt[rank].append(taken)
            loads[rank] += cost(taken)
            rooms[rank] -= len(taken)
    return dealt


def _filling_each(pieces: list[Rows], ranks: int, room: int) -> list[list[Rows]]:
    """Rank by rank, the groups whose sizes come nearest to `room`, and then a part of one more."""
    dealt, left = [], list(pieces)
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
        dealt.append(mine)
    return dealt

"""Laying sequences end to end so that the tokens they start with in common are stored once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vlkernels.layout.mask import Mask
from vlkernels.layout.spans import Ints

# Sharing adds a segment, so a common run is shared only if it is this long or half of what is left of a sequence.
_WORTH_SHARING = 16


@dataclass(frozen=True)
class PrefixTree:
    tokens: Ints  # [pack rows, fields]
    mask: Mask
    rows: list[Ints]  # per sequence, the pack row of each of its tokens
    tail_rows: list[list[Ints]]  # the same for each of its tails


@dataclass
class _Branch:
    members: list[int]  # sequences that agree on their first `agreed` tokens
    agreed: int
    stored: int  # how many of those tokens are already in the pack


def share_prefixes(sequences: Sequence[Ints], tails: Sequence[Sequence[Ints]]) -> PrefixTree:
    """Each sequence and tail is [tokens, fields]. Tokens are equal when all their fields are.

    A tail, such as a completion, continues its sequence and is never shared. Branches are stored depth first, so
    everything that sees a segment follows it in one run of rows.
    """
    segments: list[Ints] = []
    reaches: list[int] = []
    rows = [np.empty(len(sequence), dtype=np.int64) for sequence in sequences]
    tail_rows: list[list[Ints]] = [[] for _ in sequences]
    size = 0

    def store(tokens: Ints) -> Ints:
        nonlocal size
        size += len(tokens)
        segments.append(tokens)
        reaches.append(size)
        return np.arange(size - len(tokens), size)

    todo: list[_Branch | int] = list(_branches(sequences, _Branch(list(range(len(sequences))), 0, 0))[::-1])
    while todo:
        branch = todo.pop()
        if isinstance(branch, int):  # everything below this segment has been stored
            reaches[branch] = size
            continue
        members = [sequences[member] for member in branch.members]
        branch.agreed += _common_length([tokens[branch.agreed :] for tokens in members])
        run = branch.agreed - branch.stored
        if run >= _WORTH_SHARING or 2 * run >= min(map(len, members)) - branch.stored:
            todo.append(len(segments))
            stored = store(members[0][branch.stored : branch.agreed])
            for member in branch.members:
                rows[member][branch.stored : branch.agreed] = stored
                if len(sequences[member]) == branch.agreed:
                    tail_rows[member] = [store(tail) for tail in tails[member]]
            branch.stored = branch.agreed
        todo += _branches(sequences, branch)[::-1]

    mask = Mask([len(segment) for segment in segments], reaches, causal=True)
    return PrefixTree(np.concatenate(segments), mask, rows, tail_rows)


def _branches(sequences: Sequence[Ints], parent: _Branch) -> list[_Branch]:
    """The members that go on, grouped by their next token."""
    groups = defaultdict(list)
    for member in parent.members:
        if len(sequences[member]) > parent.agreed:
            groups[sequences[member][parent.agreed].tobytes()].append(member)
    return [_Branch(members, parent.agreed, parent.stored) for members in groups.values()]


def _common_length(sequences: list[Ints]) -> int:
    first, length = sequences[0], min(map(len, sequences))
    for other in sequences[1:]:
        differs = (other[:length] != first[:length]).any(axis=1)
        if differs.any():
            length = int(differs.argmax())
    return length

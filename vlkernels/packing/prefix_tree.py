"""Laying sequences end to end so that the tokens they start with in common are stored once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from vlkernels.layout.spans import Ints

# Sharing adds a segment, so a common run is shared only if it is this long or half of what is left of a sequence.
WORTH_SHARING = 16


@dataclass(frozen=True)
class TokenSequence:
    """A sequence in two parts of [tokens, fields]. Heads that are one array are known to be equal without a look."""

    head: Ints
    tail: Ints

    def __len__(self) -> int:
        return len(self.head) + len(self.tail)

    def between(self, start: int, stop: int) -> Ints:
        cut = len(self.head)
        if stop <= cut:
            return self.head[start:stop]
        tail = self.tail[max(start - cut, 0) : stop - cut]
        return tail if start >= cut else np.concatenate([self.head[start:], tail])


@dataclass
class PrefixTree:
    """Segments of tokens, depth first, so that everything that sees a segment follows it in one run."""

    paths: list[list[int]]  # for each sequence, the segments that make it up
    segments: list[Ints] = field(default_factory=list)  # [tokens, fields] each
    reaches: list[int] = field(default_factory=list)  # for each segment, where the last one below it ends
    order: list[int] = field(default_factory=list)  # the sequences, as they end in the tree
    common: list[int] = field(default_factory=list)  # how many tokens each of `order` has in common with the one before
    tokens: int = 0


@dataclass(frozen=True)
class _Branch:
    members: list[int]  # sequences that agree on their first `agreed` tokens, and on the next
    agreed: int
    stored: int  # how many of those tokens are already in the tree


def share_prefixes(sequences: Sequence[TokenSequence]) -> PrefixTree:
    """Build the tree. Tokens are equal when all their fields are, wherever each sequence's head ends."""
    tree, common = PrefixTree([[] for _ in sequences]), 0
    todo: list[_Branch | int] = [*_branches(sequences, range(len(sequences)), 0, 0)[::-1]]
    while todo:
        branch = todo.pop()
        if isinstance(branch, int):  # everything below this segment has been stored
            tree.reaches[branch] = tree.tokens
            continue
        members, stored = [sequences[member] for member in branch.members], branch.stored
        agreed, common = _common_length(members, branch.agreed), min(common, branch.agreed)
        run = agreed - stored
        if run >= WORTH_SHARING or 2 * run >= min(map(len, members)) - stored:
            segment = len(tree.segments)
            todo.append(segment)
            tree.segments.append(members[0].between(stored, agreed))
            tree.reaches.append(0)
            tree.tokens, stored = tree.tokens + run, agreed
            for member in branch.members:
                tree.paths[member].append(segment)
                if len(sequences[member]) == agreed:
                    tree.order.append(member)
                    tree.common.append(common)
                    common = agreed
        todo += _branches(sequences, branch.members, agreed, stored)[::-1]
    return tree


def _branches(sequences: Sequence[TokenSequence], members: Sequence[int], agreed: int, stored: int) -> list[_Branch]:
    """Group the members that go on by their next token."""
    groups = defaultdict(list)
    for member in members:
        if len(sequences[member]) > agreed:
            groups[sequences[member].between(agreed, agreed + 1).tobytes()].append(member)
    return [_Branch(group, agreed, stored) for group in groups.values()]


def _common_length(sequences: list[TokenSequence], agreed: int) -> int:
    """Count the tokens that all the sequences start with. The first `agreed` are known to be equal."""
    first, length = sequences[0], min(map(len, sequences))
    seen_heads = {id(first.head)}
    for other in sequences[1:]:
        start = max(agreed, min(len(other.head), length)) if id(other.head) in seen_heads else agreed
        seen_heads.add(id(other.head))
        differs = other.between(start, length) != first.between(start, length)
        if differs.any():
            length = start + int(differs.argmax()) // differs.shape[1]
    return length

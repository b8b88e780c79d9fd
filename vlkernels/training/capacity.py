"""What may go into one pack."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from vlkernels.training.balancing import WORTH_CUTTING
from vlkernels.training.dispatching import Rows
from vlkernels.training.prefixes import Prefixes
from vlkernels.training.schedule import RankPacks


class Cut(NamedTuple):
    """What a strategy decides for one pack."""

    rows: Rows
    micro_batches: list[int]  # whose losses it computes; with none, its rows go through the gradient cache


@dataclass(frozen=True)
class Capacity:
    """The limits of a pack, and the samples that they are applied to."""

    prefixes: Prefixes
    max_tokens: int
    max_sequences: int | None
    from_budget: bool  # whether `max_tokens` comes from the activation budget, and not from the caller
    is_strict: bool  # whether the user set that budget, so that a pack over it is refused

    @property
    def has_max_tokens(self) -> bool:
        return self.max_tokens < sys.maxsize

    def fits(self, parts: Sequence[Rows]) -> bool:
        rows = list(chain(*parts))
        return self.has_room_for(rows) and self.prefixes.pack_tokens(rows) <= self.max_tokens

    def joins(self, parts: Sequence[Rows]) -> bool:
        """Tell whether the parts fit, or have so much in common that splitting them would save little memory.

        Each pack holds its whole prompt. Where that alone fills the budget, a pack for each sample would take nearly
        as much memory as one for the group, and many times as long.
        """
        if self.fits(parts):
            return True
        rows, groups = list(chain(*parts)), self.prefixes.groups
        if not (self.from_budget and self.has_room_for(rows)):
            return False
        longest = max(parts, key=self.prefixes.pack_tokens)
        if self.is_strict and self.fits([longest]):
            return False
        adds_no_prompt = set(groups[rows]) == set(groups[longest])
        return adds_no_prompt and self.prefixes.pack_tokens(rows) <= WORTH_CUTTING * self.prefixes.pack_tokens(longest)

    def sizes(self, cuts: Sequence[Cut]) -> RankPacks:
        tokens = [self.prefixes.pack_tokens(cut.rows) for cut in cuts]
        return RankPacks(tokens, [size for size, cut in zip(tokens, cuts, strict=True) if not cut.micro_batches])

    def has_room_for(self, rows: Rows) -> bool:
        return len(rows) <= (self.max_sequences or len(rows))


def rows_of(batches: Sequence[Rows], indexes: Sequence[int]) -> Rows:
    return [row for index in indexes for row in batches[index]]

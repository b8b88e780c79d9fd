"""Spreading sequences over bins so that the fullest has few tokens, where a bin pays once for each prompt in it.

The bins are data-parallel ranks for `dispatching`, and one rank's packs for `evening`. Whole groups share the most, and
single sequences balance best. So the search starts from both, and moves items out of the fullest bin.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vlkernels.layout.spans import Ints

WORTH_CUTTING = 1.25  # a pack must be this many times as long as its longest part for a cut to save much memory
WORTH_SPLITTING = 1.05  # how much faster split groups must be than whole ones, if those are faster than no sharing
EVEN = 1.003  # the fullest bin over the mean, at which the search stops
_PARTNERS = 8  # how many of the emptiest bins the fullest tries to trade with

Floats = NDArray[np.float64]


class PackLimits(NamedTuple):
    """What makes a rank run a group as several packs, each with the prompt. A `Plan` tells those that held for it."""

    max_tokens: float = math.inf
    max_sequences: float = math.inf
    stages: int = 1  # of the pipeline, which is idle for a pack's time in each stage but one


NO_LIMITS = PackLimits()


@dataclass(frozen=True)
class Workload:
    """Items to spread, each a sequence or a micro-batch. A `place` is [items], with the bin of each."""

    groups: Ints  # [items], numbered from 0
    own: Ints  # [items] the tokens besides the group's prompt
    prompts: Ints  # [groups] their tokens
    limits: PackLimits = NO_LIMITS

    @property
    def lengths(self) -> Ints:
        return self.prompts[self.groups] + self.own

    @property
    def total(self) -> float:
        """The tokens of one bin that has all the items."""
        return float(self.loads(np.zeros_like(self.groups), 1)[0])

    def tokens(self, prompt: ArrayLike, own: ArrayLike, count: ArrayLike) -> Floats:
        """Count what a bin runs for `count` items of one group, which have `own` tokens together."""
        prompt, own, count = np.asarray(prompt), np.asarray(own), np.asarray(count)
        room = np.maximum(self.limits.max_tokens - prompt, (WORTH_CUTTING - 1) * prompt)
        per_pack = np.minimum(room * np.maximum(count, 1) / np.maximum(own, 1), self.limits.max_sequences)
        return own + prompt * np.maximum(np.ceil(count / np.maximum(np.floor(per_pack), 1)), count > 0)

    def loads(self, place: Ints, bins: int) -> Floats:
        """Count each bin's tokens."""
        return self.tokens(self.prompts, *self._sums(place, bins)).sum(1)

    def balanced(self, whole: Ints, bins: int, equal_counts: bool = False) -> Ints:
        """Improve on `whole`, a place that keeps groups together. No bin that has an item there is left empty."""
        best, least = whole, self.loads(whole, bins).max()
        for start in self._starts(whole, bins, equal_counts):
            if least <= EVEN * self.total / bins:
                break
            place = self._improved(start, bins, equal_counts)
            if (fullest := self.loads(place, bins).max()) < least and len(set(place)) >= len(set(whole)):
                best, least = place, fullest
        return best

    def _starts(self, whole: Ints, bins: int, equal_counts: bool) -> Iterator[Ints]:
        yield whole
        if not equal_counts:
            yield self.in_runs(bins)
        # This is a trainer's own way, so it can win only where sharing saves less than the groups' sizes differ.
        if self.loads(whole, bins).max() * WORTH_CUTTING > self.lengths.sum() / bins:
            yield self._longest_first(bins, equal_counts)

    def in_runs(self, bins: int) -> Ints:
        """Lay the groups end to end, and split that line into parts of equal length."""
        own, counts = (sums[0] for sums in self._sums(np.zeros_like(self.groups), 1))
        order = np.argsort(self.groups, kind="stable")
        sizes = (self.own + ((self.tokens(self.prompts, own, counts) - own) / counts)[self.groups])[order]
        middles = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
        return (middles * bins).astype(np.int64)[np.argsort(order)]

    def _longest_first(self, bins: int, equal_counts: bool) -> Ints:
        """Give each item in turn to the emptiest bin, as if nothing were shared."""
        lengths, place = self.lengths, np.zeros_like(self.groups)
        loads, counts = np.zeros(bins), np.zeros(bins)
        for item in np.argsort(-lengths, kind="stable"):
            place[item] = chosen = loads.argmin()
            counts[chosen] += 1
            loads[chosen] += math.inf if equal_counts and counts[chosen] * bins == len(place) else lengths[item]
        return place

    def _improved(self, start: Ints, bins: int, equal_counts: bool) -> Ints:
        """Move or swap one item of the fullest bin at a time, for as long as that makes it less full."""
        place, (own, counts) = start.copy(), self._sums(start, bins)
        loads = self.loads(place, bins)
        while loads[full := int(loads.argmax())] > EVEN * loads.mean():
            leaving = np.flatnonzero(place == full)[:, None]
            for other in np.argsort(loads, kind="stable")[: min(_PARTNERS, bins - 1)]:
                coming = np.append(np.flatnonzero(place == other), np.full(int(not equal_counts), -1))[None, :]
                here = loads[full] + self._change(own[full], counts[full], leaving, coming)  # [leaving, coming]
                there = loads[other] + self._change(own[other], counts[other], coming, leaving)
                squares = np.where(np.maximum(here, there) < loads[full], here**2 + there**2, math.inf)
                if np.isfinite(squares).any():
                    break
            else:
                break
            chosen = np.unravel_index(squares.argmin(), squares.shape)
            loads[full], loads[other] = here[chosen], there[chosen]
            for item, source, target in ((leaving[chosen[0], 0], full, other), (coming[0, chosen[1]], other, full)):
                if item >= 0:
                    place[item] = target
                    own[[source, target], self.groups[item]] += -self.own[item], self.own[item]
                    counts[[source, target], self.groups[item]] += -1, 1
        return place

    def _change(self, own: Floats, counts: Floats, leaving: Ints, coming: Ints) -> Floats:
        """Count the tokens that a bin gains by each trade of one item for another. Item -1 is none."""

        def gain(items: Ints, more_own: Ints, more_items: Ints) -> Floats:
            group = self.groups[items]
            before = self.prompts[group], own[group], counts[group]
            return self.tokens(before[0], before[1] + more_own, before[2] + more_items) - self.tokens(*before)

        leaves, comes = (leaving >= 0).astype(np.int64), (coming >= 0).astype(np.int64)
        lost, won = self.own[leaving] * leaves, self.own[coming] * comes
        apart = gain(leaving, -lost, -leaves) + gain(coming, won, comes)
        return np.where(self.groups[leaving] == self.groups[coming], gain(leaving, won - lost, comes - leaves), apart)

    def _sums(self, place: Ints, bins: int) -> tuple[Floats, Floats]:
        """Return the items' own tokens and their number, each as [bins, groups]."""
        own, counts = np.zeros((2, bins, len(self.prompts)))
        np.add.at(own, (place, self.groups), self.own)
        np.add.at(counts, (place, self.groups), 1)
        return own, counts

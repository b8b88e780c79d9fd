"""How long a step takes, in tokens, given the packs of all its ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from vlkernels.backends.protocol import ModelBackend
from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.objects import all_gather_objects

FORWARD_SHARE = 1 / 3  # of a forward and backward pass


class RankPacks(NamedTuple):
    """The tokens of one rank's packs, in the order in which they run."""

    packs: Sequence[float]
    cached: Sequence[float] = ()  # those that also run forward before, for gradient caching


@dataclass(frozen=True)
class Schedule:
    """The ranks of a step, and how they wait for each other. All of them make each call together."""

    gather: Callable[[Any], list[Any]]  # takes this rank's value to every rank's
    in_step: bool = False  # whether each pack takes as long as the longest that another rank runs meanwhile
    stages: int = 1  # of the pipeline

    @classmethod
    def of(cls, backend: ModelBackend, comms: Sequence[Communicator]) -> "Schedule":
        return cls(partial(_gather, comms), backend.runs_in_step, backend.stages)

    def duration(self, everyone: Sequence[RankPacks]) -> float:
        """Return the tokens that one rank alone would run in the step's time."""
        packs, cached = zip(*everyone, strict=True)
        return self._pass_duration(packs) + FORWARD_SHARE * self._pass_duration(cached)

    def _pass_duration(self, by_rank: Sequence[Sequence[float]]) -> float:
        if self.in_step:
            by_rank = [[max(meanwhile) for meanwhile in zip_longest(*by_rank, fillvalue=0)]]
        return max(sum(packs) + (self.stages - 1) * max(packs, default=0) for packs in by_rank)


def _gather(comms: Sequence[Communicator], value: object) -> list[Any]:
    values = [value]
    for comm in comms:
        values = list(chain(*all_gather_objects(values, comm)))
    return values

"""The ranks that pool their rows. TRL deals neighbouring rows, and so a group's, to neighbouring ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.layout.limits import whole_number


class ContextRanks:
    """This rank's context-parallel group, which may be itself alone."""

    def __init__(self, cp_size: Any, world_size: int) -> None:
        self.size = whole_number(cp_size, "cp_size", least=1)
        if world_size % self.size:
            raise ValueError(
                f"cp_size={self.size} must divide the number of processes, which is {world_size}; start a multiple of "
                f"{self.size} with torchrun or accelerate launch"
            )
        self._world = Communicator(None) if world_size > 1 else None
        self.group = dist.new_subgroups(self.size)[0] if self.size > 1 else None
        self.rank = dist.get_rank(self.group) if self.size > 1 else 0

    def pooled(self, items: list[Any]) -> list[Any]:
        """The items of all these ranks, in rank order. Tensors among them must be on the CPU."""
        if self.group is None:
            return items
        lists: list[Any] = [None] * self.size
        dist.all_gather_object(lists, items, self.group)
        return [item for theirs in lists for item in theirs]

    def own(self, pooled: list[Any]) -> list[Any]:
        """This rank's part, where each gave equally many."""
        count = len(pooled) // self.size
        return pooled[self.rank * count : (self.rank + 1) * count]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on every rank of the run if the block raises on any, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.most(error)
        else:
            self.most(0)

    def most(self, count: int | Exception) -> int:
        """The largest count on any rank of the run. An error on one is raised on all."""
        if self._world is not None:
            return check_ranks(self._world, count if isinstance(count, Exception) else RankReport({}, [count]))[0]
        if isinstance(count, Exception):
            raise count
        return count

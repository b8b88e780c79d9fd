"""The ranks that pool their rows. TRL gives neighbouring rows, and so a group's, to neighbouring ranks."""

from typing import TypeVar

import torch.distributed as dist

from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.objects import all_gather_objects
from vlkernels.layout.limits import whole_number

T = TypeVar("T")


class ContextRanks:
    """This rank's context-parallel group `cp`, and all the run's ranks `world`. None stands for this rank alone."""

    def __init__(self, cp_size: object, world_size: int) -> None:
        self.size = whole_number(cp_size, "cp_size", least=1)
        if world_size % self.size:
            raise ValueError(
                f"cp_size={self.size} must divide the number of processes, which is {world_size}; start a multiple of "
                f"{self.size} with torchrun or accelerate launch"
            )
        self.world = Communicator(None) if world_size > 1 else None
        self.cp = Communicator(dist.new_subgroups(self.size)[0]) if self.size > 1 else None
        self.rank = self.cp.rank if self.cp else 0

    def pooled(self, items: list[T]) -> list[T]:
        """Return the items of the whole CP group, in rank order. Tensors among them must be on the CPU."""
        return [item for theirs in all_gather_objects(items, self.cp) for item in theirs]

    def own(self, pooled: list[T]) -> list[T]:
        """Return this rank's part of a list to which each rank gave equally many."""
        count = len(pooled) // self.size
        return pooled[self.rank * count : (self.rank + 1) * count]

"""One rank of a cluster that is not there: nodes of 8 GPUs, whose other ranks send nothing and agree with this one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from vlkernels.distributed import consistency
from vlkernels.distributed.communicator import Communicator
from vlkernels.layout.spans import Ints

GPUS_PER_NODE = 8


def join_fake_cluster(rank: int, world_size: int) -> ExitStack:
    """Until the process ends, or the result is closed."""
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=rank, world_size=world_size)
    answers = ExitStack()
    answers.enter_context(patch.object(consistency, "_all_gather", _everyone_agrees))
    answers.enter_context(patch.object(dist, "all_gather_object", _everyone_has_the_same))
    return answers


@contextmanager
def fake_ranks(rank: int, world_size: int) -> Iterator[Any]:
    answers = join_fake_cluster(rank, world_size)
    try:
        yield dist.group.WORLD
    finally:
        answers.close()
        dist.destroy_process_group()


def _everyone_agrees(words: Ints, comm: Communicator) -> Ints:
    everyone = np.tile(words, (comm.size, 1))
    everyone[:, consistency._NODE] = np.arange(comm.size) // GPUS_PER_NODE
    return everyone


def _everyone_has_the_same(values: list[object], value: object, group: object = None) -> None:
    values[:] = [value] * len(values)

"""Collectives of picklable Python objects. Tensors among them must be on the CPU."""

import pickle
from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from vlkernels.distributed.communicator import Communicator
from vlkernels.layout.transfers import to_numpy

T = TypeVar("T")


def all_gather_objects(value: T, comm: Communicator | None) -> list[T]:
    """Return every rank's `value`, in rank order. None stands for this rank alone."""
    if comm is None:
        return [value]
    values = [value] * comm.size
    dist.all_gather_object(values, value, comm.group)
    return values


def all_to_all_objects(payloads: Sequence[T], comm: Communicator) -> list[T]:
    """Send `payloads[r]` to rank r, and return what each rank sent here, in rank order."""
    parts = [torch.frombuffer(bytearray(pickle.dumps(one)), dtype=torch.uint8).to(comm.device) for one in payloads]
    sizes = [theirs[comm.rank] for theirs in all_gather_objects([len(part) for part in parts], comm)]
    return [pickle.loads(to_numpy(part).data) for part in comm.swap(parts, sizes).split(sizes)]

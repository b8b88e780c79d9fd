"""An all-gather of prompts that sends each block of pixels once, however many prompts view it."""

import pickle
from io import BytesIO
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.objects import all_gather_objects

T = TypeVar("T")
Name = tuple[int, int]  # of a storage: the rank that sent it, and how many that rank had sent before

_CHUNK = 64 * 2**20  # bytes on the device at a time, where the group communicates through it


class _View(NamedTuple):
    """A tensor without its memory."""

    storage: Name
    dtype: torch.dtype
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]  # offset, shape and strides
    kind: type[Tensor]
    attributes: dict[str, object]


class PixelExchange:
    """Holds all the pixels that the ranks of `comm` have exchanged, so make a new one for each generation."""

    def __init__(self, comm: Communicator | None) -> None:
        self._comm, self._sent = comm, 0
        self._storages: dict[Name, Tensor] = {}  # uint8 [bytes]
        self._names: dict[int, Name] = {}  # by address

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. Pixels that all ranks have from an earlier call are not sent."""
        comm = self._comm
        if comm is None:
            return [value]
        new: dict[Name, int] = {}  # the bytes of each storage that this rank has to send
        pickler = pickle.Pickler(buffer := BytesIO())
        pickler.persistent_id = lambda item: self._view_of(item, comm.rank, new)  # type: ignore[method-assign]
        pickler.dump(value)
        everyone = all_gather_objects((buffer.getvalue(), new), comm)
        for _, sizes in everyone:
            for name, size in sizes.items():
                self._broadcast(name, size, comm)
        return [value if rank == comm.rank else self._unpickled(data) for rank, (data, _) in enumerate(everyone)]

    def _view_of(self, item: object, rank: int, new: dict[Name, int]) -> _View | None:
        if not isinstance(item, Tensor) or item.dtype == torch.int64 or not item.numel():  # ids and grids are pickled
            return None
        storage = item.untyped_storage()
        if storage.data_ptr() not in self._names:
            name, self._sent = (rank, self._sent), self._sent + 1
            self._hold(name, torch.empty(0, dtype=torch.uint8, device=item.device).set_(storage))
            new[name] = storage.nbytes()
        layout = int(item.storage_offset()), tuple(item.shape), item.stride()
        return _View(self._names[storage.data_ptr()], item.dtype, layout, type(item), vars(item))

    def _hold(self, name: Name, data: Tensor) -> None:
        self._storages[name], self._names[data.data_ptr()] = data, name

    def _broadcast(self, name: Name, size: int, comm: Communicator) -> None:
        sender = name[0]
        if sender != comm.rank:
            self._hold(name, torch.empty(size, dtype=torch.uint8, device="cpu"))
        for chunk in self._storages[name].split(_CHUNK):
            staged = chunk.to(comm.device) if sender == comm.rank else torch.empty_like(chunk, device=comm.device)
            dist.broadcast(staged, dist.get_global_rank(comm.group, sender), comm.group)
            if sender != comm.rank:
                chunk.copy_(staged)

    def _unpickled(self, data: bytes) -> T:  # type: ignore[type-var]
        unpickler = pickle.Unpickler(BytesIO(data))
        unpickler.persistent_load = self._tensor_of  # type: ignore[method-assign]
        return unpickler.load()

    def _tensor_of(self, view: _View) -> Tensor:
        data = self._storages[view.storage]
        tensor = data.new_empty(0, dtype=view.dtype).set_(data.untyped_storage(), *view.layout).as_subclass(view.kind)
        vars(tensor).update(view.attributes)
        return tensor

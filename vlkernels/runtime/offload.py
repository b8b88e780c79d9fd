"""Checkpoints in CPU memory. They leave on a stream of their own, and each comes back one layer before it is needed."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from weakref import finalize, ref

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from vlkernels.layout.transfers import copy_stream, has_values

# PyTorch rounds each pinned block up to a power of two. Blocks of this size waste nothing, and fit any later pack.
_BLOCK_BYTES = 2**24

_Saved = tuple["Tensor | _Offloaded", "_Offloaded | None"]  # a tensor, and the input to prefetch when it is needed


class _PinnedCache:
    """The bytes of our freed blocks that PyTorch keeps pinned for reuse, and that the system therefore counts as used.

    PyTorch's own count of idle blocks is of no use: a freed block stays active in it until a later allocation.
    """

    def __init__(self) -> None:
        self._idle = self._released = 0

    def idle_bytes(self) -> int:
        released = torch.cuda.host_memory_stats().get("allocated_bytes.freed", 0)  # as by a CUDA graph's capture
        self._idle, self._released = max(0, self._idle - max(0, released - self._released)), released
        return self._idle

    def take(self, size: int) -> None:
        self._idle = max(0, self.idle_bytes() - size)

    def give_back(self, size: int) -> None:
        self._idle += size


pinned_cache = _PinnedCache()


class Offload:
    """Offloads the first `count` layer inputs of one forward pass. The next one's use starts the first prefetch."""

    def __init__(self, count: int) -> None:
        self._left = count
        self._last: ref[_Offloaded] | None = None  # autograd keeps the hooks, and they must not keep a tensor

    def saving(self, is_input: Callable[[Tensor], bool]) -> saved_tensors_hooks:
        """Return the hooks to run one layer under. `is_input` picks its input among the tensors that it saves."""

        def pack(tensor: Tensor) -> _Saved:
            if not is_input(tensor):
                return tensor.detach(), None
            before = self.settle()
            if self._left == 0:
                self._last = None
                return tensor.detach(), before
            offloaded, self._left = _Offloaded(tensor), self._left - 1
            self._last = ref(offloaded)
            return offloaded, before

        return saved_tensors_hooks(pack, _unpack)

    def settle(self) -> "_Offloaded | None":
        """Free the device's copy of the input that was offloaded last, and return that input."""
        if offloaded := self._last() if self._last else None:
            offloaded.settle()
        return offloaded


def same_storage(tensor: Tensor) -> Callable[[Tensor], bool]:
    """Return a test for views of the tensor, which does not keep it alive."""
    storage = ref(tensor.untyped_storage())
    return lambda other: other.untyped_storage() is storage()


def _unpack(packed: _Saved) -> Tensor:
    saved, before = packed
    tensor = saved.take() if isinstance(saved, _Offloaded) else saved
    if before is not None:
        before.fetch()
    return tensor


class _Offloaded:
    """A tensor in pinned CPU memory, and on the device too while it is on its way there or back."""

    _copied: torch.cuda.Event | None = None  # the end of its last copy

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        self._is_cuda = tensor.is_cuda and has_values(tensor)
        self._on_device: Tensor | None = tensor.detach().contiguous()
        self._blocks = [
            torch.empty(part.shape, dtype=part.dtype, device="cpu", pin_memory=self._is_cuda)
            for part in _blocks_of(self._on_device)
        ]
        if self._is_cuda:
            pinned_cache.take(tensor.nbytes)
            finalize(self, pinned_cache.give_back, tensor.nbytes)
        self._copy(self._blocks, _blocks_of(self._on_device))

    def settle(self) -> None:
        self._wait()
        self._on_device = None

    def fetch(self) -> None:
        if self._on_device is None:
            self._on_device = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._copy(_blocks_of(self._on_device), self._blocks)

    def take(self) -> Tensor:
        self.fetch()
        tensor = self._on_device
        assert tensor is not None
        self.settle()
        return tensor

    def __del__(self) -> None:
        if self._on_device is not None:  # a pass was given up, and the memory must not be reused under a copy
            self._wait()

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        with ExitStack() as stack:
            if self._is_cuda:
                side = copy_stream(self._device)
                side.wait_stream(torch.cuda.current_stream(self._device))
                self._copied = torch.cuda.Event()
                stack.callback(self._copied.record, side)
                stack.enter_context(torch.cuda.stream(side))
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)

    def _wait(self) -> None:
        if self._copied is not None:
            torch.cuda.current_stream(self._device).wait_event(self._copied)


def _blocks_of(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(_BLOCK_BYTES // tensor.element_size())

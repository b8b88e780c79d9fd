"""CUDA graphs on a CPU: a capture notes each op and Triton launch with its tensors, and a replay runs only those."""

import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from vlkernels.ops import launching

_SYNCS = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "masked_select", "lift_fresh"}


class _Syncs(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function._opname in _SYNCS:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        return function(*args, **(kwargs or {}))


class _Graph(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts, self.tape, self.overwritten, self.stack = counts, [], [], ExitStack()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function._opname not in _SYNCS, "this would have broken a real capture"
        if function._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = function(*args, **(kwargs or {}))
        self.tape.append((function, args, kwargs or {}, result))
        return result

    def _launch(self, *args, **kwargs):
        with _disable_current_modes():
            launching.launch(*args, **kwargs)
        self.tape.append((launching.launch, args, kwargs, None))

    def capture_begin(self, capture_error_mode):
        self.counts["captures"] += 1
        self.stack.enter_context(mock.patch("vlkernels.ops.decode.kernel.launch", self._launch))
        self.stack.enter_context(self)

    def capture_end(self):
        """A capture runs nothing."""
        self.stack.close()
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def replay(self):
        self.counts["replays"] += 1
        for function, args, kwargs, result in self.tape:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def fake_graphs():
    """Gives the numbers of captures and replays."""
    counts, watch = Counter(), ExitStack()

    def set_sync_debug_mode(mode):
        if mode:
            watch.enter_context(mock.patch("vlkernels.ops.decode.kernel.launch", _unwatched))
            watch.enter_context(_Syncs())
        else:
            watch.close()

    with (
        mock.patch("vlkernels.generation.decoding.on_gpu", return_value=True),
        mock.patch("vlkernels.generation.cuda_graph._on_capture_stream", nullcontext),
        mock.patch.multiple(
            torch.cuda,
            CUDAGraph=lambda: _Graph(counts),
            get_rng_state=lambda _: torch.get_rng_state(),
            get_sync_debug_mode=lambda: 0,
            set_sync_debug_mode=set_sync_debug_mode,
        ),
    ):
        yield counts


def _unwatched(*args, **kwargs):
    with _disable_current_modes():
        launching.launch(*args, **kwargs)

"""Switching Transformers' own activation checkpointing on or off for one call of a layer."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer as Layer

from vlkernels.runtime.recompute import NON_REENTRANT, is_reentrant

_SWITCHES = ("gradient_checkpointing", "_gradient_checkpointing_func", "training")
_SLEEP_MODES = ("vllm.device_allocator.cumem", "torch_memory_saver")  # of vLLM and of SGLang

_locks: WeakKeyDictionary[nn.Module, RLock] = WeakKeyDictionary()  # two threads may share a model


@contextmanager
def checkpointing(layer: Layer, on: bool, hidden: Tensor) -> Iterator[None]:
    """Set the layer's switches inside. Transformers checkpoints only in training; the layer's parts keep their mode."""
    if not on and not (layer.gradient_checkpointing and layer.training):
        yield
        return
    with _locks.setdefault(layer, RLock()):
        before = {name: vars(layer)[name] for name in _SWITCHES if name in vars(layer)}
        own = before.get("_gradient_checkpointing_func") if layer.gradient_checkpointing and layer.training else None
        # A reentrant checkpoint runs more again, and gives no gradient at all if its input needs none.
        function = NON_REENTRANT if own is None or is_reentrant(own) or not hidden.requires_grad else own
        vars(layer).update(zip(_SWITCHES, (on, function, layer.training or on), strict=True))
        try:
            yield
        finally:
            for name in _SWITCHES:
                del vars(layer)[name]
            vars(layer).update(before)


def free_cache_after_backward(hidden: Tensor) -> None:
    """Empty PyTorch's cache after backward if an engine sleeps in this process, since it needs its memory to wake."""
    if hidden.is_cuda and hidden.requires_grad and any(name in sys.modules for name in _SLEEP_MODES):
        hidden.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(torch.cuda.empty_cache))

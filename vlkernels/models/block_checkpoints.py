"""Running a tower block under the checkpoint function that it was given, unless that one is reentrant."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from transformers import GradientCheckpointingLayer

from vlkernels.layout.mask import Mask
from vlkernels.ops.module_state import ModuleState
from vlkernels.runtime.recompute import is_reentrant, recomputed


class _Reentrant(Exception):
    """A reentrant checkpoint would hand DDP each parameter's gradient once per chunk."""


class BlockRunner:
    """Runs one block on each chunk of one call of the tower."""

    def __init__(self, block: GradientCheckpointingLayer) -> None:
        self._block, self._state = block, ModuleState(block)
        # Inside any wrapper, since a flag set on that would not reach the block.
        self._flagged = [module for module in block.modules() if vars(module).get("gradient_checkpointing")]
        self._checkpoints = block.training and block.gradient_checkpointing
        self._own = getattr(block, "_gradient_checkpointing_func", None) if self._checkpoints else None
        if is_reentrant(self._own):
            self._own = None

    def __call__(self, mask: Mask, hidden: Tensor, rotation: tuple[Tensor, Tensor], must_recompute: bool) -> Tensor:
        # The tables are inputs: in a closure, every chunk's would stay alive until backward.
        run, inputs = partial(self._run, mask), (hidden, *rotation)
        if self._own is not None and torch.is_grad_enabled():
            with suppress(_Reentrant):
                return recomputed(partial(_only_with_gradients, run), *inputs, state=self._state, using=self._own)
            self._own = None
        return recomputed(run, *inputs, state=self._state) if must_recompute or self._checkpoints else run(*inputs)

    def _run(self, mask: Mask, hidden: Tensor, *rotation: Tensor) -> Tensor:
        """Call the block with its own checkpointing off. Earlier releases of Transformers do that in `__call__`."""
        for module in self._flagged:
            module.gradient_checkpointing = False
        try:
            return self._block(hidden, cu_seqlens=mask, position_embeddings=rotation)
        finally:
            for module in self._flagged:
                module.gradient_checkpointing = True


def _only_with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Raise inside a reentrant checkpoint of the user's own, which shows by a first run with autograd off."""
    if not torch.is_grad_enabled():
        raise _Reentrant
    return function(*inputs)

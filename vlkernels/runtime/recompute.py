"""Running a function again in backward, in place of keeping its activations."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from vlkernels.ops.module_state import ModuleState

Result = TypeVar("Result")
NON_REENTRANT = partial(checkpoint, use_reentrant=False)


def is_reentrant(checkpoint_function: object) -> bool:
    """Tell whether a checkpoint function that Transformers has configured says that it is reentrant."""
    return bool(getattr(checkpoint_function, "keywords", {}).get("use_reentrant"))


def recomputed(
    function: Callable[..., Result],
    *inputs: Tensor,
    state: ModuleState,
    using: Callable[..., Any] = NON_REENTRANT,
) -> Result:
    """Run now without keeping activations, and again in backward, with the modules as `state` has them.

    An input must be a tensor on the compute device: that is whose random state and autocast are restored. The
    second run goes to the end, so that FSDP's hooks stay in pairs. `using` is the checkpoint function.
    """
    if not torch.is_grad_enabled():
        return function(*inputs)

    def run(*inputs: Tensor) -> Result:
        with state.restored():
            return function(*inputs)

    with set_checkpoint_early_stop(False):
        return using(run, *inputs)

"""Two ways not to keep activations on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from vlkernels.ops.module_state import ModuleState

Result = TypeVar("Result")
_NON_REENTRANT = partial(checkpoint, use_reentrant=False)


def recomputed(
    function: Callable[..., Result],
    *inputs: Any,
    state: ModuleState,
    using: Callable[..., Any] = _NON_REENTRANT,
) -> Result:
    """Run now without keeping activations, and again in backward, with the modules as `state` has them.

    An input must be a tensor on the compute device: that is whose random state and autocast are restored. The
    second run goes to the end, so that FSDP's hooks stay in pairs. `using` is the checkpoint function.
    """
    if not torch.is_grad_enabled():
        return function(*inputs)

    def run(*inputs: Any) -> Result:
        with state.restored():
            return function(*inputs)

    with set_checkpoint_early_stop(False):
        return using(run, *inputs)


def offloading(hidden: Tensor) -> saved_tensors_hooks:
    """Inside, `hidden` goes to CPU memory if it is saved for backward, as a checkpointed layer's input is."""
    storage = ref(hidden.untyped_storage())  # autograd keeps the hooks, and they must not keep the tensor

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        if tensor.untyped_storage() is not storage():
            return tensor.detach(), tensor.device
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        return copy.copy_(tensor, non_blocking=True), tensor.device

    return saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1], non_blocking=True))

"""Keeping an FSDP2 model's weights gathered for many calls, such as the steps of a rollout."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

from torch import nn
from torch.distributed.fsdp import FSDPModule

from vlkernels.runtime.stored_weights import parameter_groups


def bytes_to_gather(model: nn.Module) -> int:
    """Count the memory that `weights_gathered` adds, in the dtypes that FSDP computes in."""
    return sum(
        parameter.sharded_param.numel() * (group.mp_policy.param_dtype or parameter.sharded_param.dtype).itemsize
        for unit in _units(model)
        for group in parameter_groups(unit)
        if not group.is_unsharded
        for parameter in group.fsdp_params
    )


@contextmanager
def weights_gathered(model: nn.Module) -> Iterator[None]:
    """Inside, no call of the model communicates, and FSDP's hooks only cast. Every rank of the mesh must enter it.

    Enter it within the root's forward, where FSDP has set its streams up.
    """
    with ExitStack() as stack:
        for unit in _units(model):
            groups = parameter_groups(unit)
            if not all(group.is_unsharded for group in groups):
                stack.callback(unit.reshard)
                unit.unshard()
            # This is `set_reshard_after_forward(False)`, which has no getter to undo it with.
            for group in groups:
                stack.enter_context(mock.patch.object(group, "post_forward_mesh_info", None))
        yield


def _units(model: nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]

"""Whether a tower is still the one that made some features.

Only its values can tell. Version counters miss a write through `.data`, and they move when FSDP reshards, when
weights are offloaded, and when a trainer swaps equal weights in for its reference.
"""

from collections.abc import Iterator
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.nn.functional import pad

from vlkernels.distributed.communicator import Communicator
from vlkernels.packing.digests import row_checksums
from vlkernels.packing.encoded import Origin
from vlkernels.transfers import has_values, to_numpy

_ROW_BYTES = 4096
_ADAPTER_SWITCHES = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
_AGAIN = "call encode_prompt again, on the prompt as it was before"

_identities: WeakKeyDictionary[nn.Module, bytes] = WeakKeyDictionary()


def is_frozen(tower: nn.Module) -> bool:
    """In any autograd mode."""
    return not any(parameter.requires_grad for parameter in tower.parameters())


def origin_of(tower: nn.Module, comm: Communicator | None) -> Origin:
    """It reads each weight once. Under FSDP2 those are this rank's shards, whether or not they are gathered now."""
    adapters = [module for module in tower.modules() if hasattr(type(module), "adapter_layer_names")]
    digest = xxhash.xxh3_128(
        repr([[getattr(one, name, None) for name in _ADAPTER_SWITCHES] for one in adapters]).encode()
    )
    for tensor in _stored_tensors(tower):
        digest.update(repr((tuple(tensor.shape), tensor.dtype)).encode())
        if has_values(tensor) and tensor.numel():
            data = tensor.contiguous().view(-1).view(torch.uint8)  # by checksums, which are the same on any device
            digest.update(to_numpy(row_checksums(pad(data, (0, -len(data) % _ROW_BYTES)).view(-1, _ROW_BYTES))).data)
    ranks = (dist.get_rank(), *dist.get_process_group_ranks(comm.group)) if comm else ()
    return Origin(_identities.setdefault(tower, uuid4().bytes), digest.digest(), ranks)


def check_origin(then: Origin, now: Origin, tower: nn.Module) -> None:
    if then.tower != now.tower:
        raise ValueError(f"this prompt was encoded by another model; {_AGAIN}, with this model")
    if not is_frozen(tower):
        raise ValueError(
            "this prompt was encoded while the vision tower was frozen, but the tower is trained now and would get no "
            "gradient; pass the prompt as it was before encode_prompt, or freeze the tower"
        )
    if then.state != now.state:
        raise ValueError(f"the vision tower's weights or adapters have changed since this prompt was encoded; {_AGAIN}")
    if then.ranks != now.ranks:
        raise ValueError(f"this prompt was encoded on another rank, or in another context-parallel group; {_AGAIN}")


def _stored_tensors(tower: nn.Module) -> Iterator[Tensor]:
    shards = dict(_fsdp_shards())
    for module in tower.modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:  # a first call may add such
                stored = shards.get((module, name), tensor)
                yield getattr(stored, "_local_tensor", stored).detach()


def _fsdp_shards() -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
    """Of every unit in the process: the one that holds the tower's weights may be any module above it."""
    for unit in list(_module_state_mapping):
        state: Any = unit._get_fsdp_state() if hasattr(unit, "_get_fsdp_state") else None  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for parameter in (parameter for group in groups if group for parameter in group.fsdp_params):
            yield (parameter._module_info.module, parameter._module_info.param_name), parameter.sharded_param

"""Whether a tower is still the one that made some features.

Only its values can tell. Version counters miss a write through `.data`, and they move when FSDP reshards, when
weights are offloaded, and when a trainer swaps equal weights in for its reference.
"""

from collections.abc import Iterator
from uuid import uuid4
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.nn.functional import pad

from vlkernels.distributed.communicator import Communicator
from vlkernels.layout.transfers import has_values, to_numpy
from vlkernels.ops.dtypes import dtype_name
from vlkernels.packing.digests import row_checksums
from vlkernels.packing.encoded import Origin
from vlkernels.runtime.stored_weights import fsdp_parameters, stored
from vlkernels.runtime.tower_code import why_unrepeatable

_ROW_BYTES = 4096
_ADAPTER_SWITCHES = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
_AGAIN = "call encode_prompt again, on the prompt as it was before"

_identities: WeakKeyDictionary[nn.Module, bytes] = WeakKeyDictionary()


def is_frozen(tower: nn.Module) -> bool:
    """Tell whether none of its parameters is trained, whatever the autograd mode."""
    return not any(parameter.requires_grad for parameter in tower.parameters())


def origin_of(tower: nn.Module, comm: Communicator | None) -> Origin:
    """Describe the tower as it is now. This reads each weight once; under FSDP2, this rank's shard of it."""
    digest = xxhash.xxh3_128(switches_of(tower).encode())
    for tensor in _stored_tensors(tower):
        digest.update(repr((tuple(tensor.shape), tensor.dtype)).encode())
        if has_values(tensor) and tensor.numel():
            data = tensor.contiguous().view(-1).view(torch.uint8)  # by checksums, which are the same on any device
            digest.update(to_numpy(row_checksums(pad(data, (0, -len(data) % _ROW_BYTES)).view(-1, _ROW_BYTES))).data)
    ranks = (dist.get_rank(), *dist.get_process_group_ranks(comm.group)) if comm else ()
    return Origin(_identities.setdefault(tower, uuid4().bytes), digest.digest(), ranks, precision_of(tower))


def switches_of(root: nn.Module) -> str:
    """Describe what the modules' results depend on beside their weights: adapters' switches, and constants."""
    adapters = [module for module in root.modules() if hasattr(type(module), "adapter_layer_names")]
    switches = [[getattr(one, name, None) for name in _ADAPTER_SWITCHES] for one in adapters]
    return repr(switches) + repr([setting for module in root.modules() for setting in _settings(module)])


def check_origin(then: Origin, now: Origin, tower: nn.Module) -> None:
    """Refuse features that the tower might not give now. `check_precision` follows inside the model's autocast."""
    if then.tower != now.tower:
        raise ValueError(f"this prompt was encoded by another model; {_AGAIN}, with this model")
    if not is_frozen(tower):
        raise ValueError(
            "this prompt was encoded while the vision tower was frozen, but the tower is trained now and would get no "
            "gradient; pass the prompt as it was before encode_prompt, or freeze the tower"
        )
    if reason := why_unrepeatable(tower):
        raise ValueError(f"the vision tower might no longer give this prompt's features, because {reason}; {_AGAIN}")
    if then.state != now.state:
        raise ValueError(
            f"the vision tower's weights or adapters have changed since this prompt was encoded, or its modules have; "
            f"{_AGAIN}"
        )
    if then.ranks != now.ranks:
        raise ValueError(f"this prompt was encoded on another rank, or in another context-parallel group; {_AGAIN}")


def check_precision(then: Origin, now: str) -> None:
    if then.precision != now:
        raise ValueError(
            f"these frames were encoded in {then.precision}, but the vision tower now computes in {now}; call "
            "encode_prompt under the same autocast as this call or, in a trainer, set VLKERNELS_ENCODED_GIB=0"
        )


def precision_of(tower: nn.Module) -> str:
    """Describe the dtypes that the tower would compute in now. Autocast to its weights' own dtype does not count."""
    sharded, dtypes = fsdp_parameters(), set()
    for module in tower.modules():
        for name, weight in module._parameters.items():
            if weight is not None and weight.is_floating_point():
                unit = sharded.get((module, name))
                dtypes.add((unit.mp_policy.param_dtype or unit.sharded_param.dtype) if unit else weight.dtype)
    casts = {torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)}
    weights, autocast = (" and ".join(sorted(map(dtype_name, some))) for some in (dtypes, casts))
    return weights if casts in (set(), dtypes) else f"{weights} under autocast to {autocast}"


def _settings(module: nn.Module) -> list[object]:
    """List a module's constants, and what a leaf is. Wrappers add nothing, so a reference's tower may have others."""
    kinds = (float,) if module._modules else (float, str)
    constants = [item for item in vars(module).items() if type(item[1]) in kinds and not item[0].startswith("_")]
    return [*sorted(constants), *([] if module._modules else [getattr(type(module).forward, "__qualname__", "")])]


def _stored_tensors(tower: nn.Module) -> Iterator[Tensor]:
    sharded = fsdp_parameters()
    for module in tower.modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:  # a first call may add such
                yield stored(tensor, sharded.get((module, name)))

"""What the libraries around the model mean for the packed path: FSDP, PEFT, Accelerate, DeepSpeed."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from accelerate import state as accelerate
from accelerate.utils import get_mixed_precision_context_manager
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from vlkernels.distributed.communicator import Communicator
from vlkernels.runtime.stored_weights import parameter_groups


def check_wrappers(lm: PreTrainedModel, tower: nn.Module | None) -> None:
    """Refuse a model that is spread over devices, or sharded in a way that would hang."""
    placements = set(map(str, (getattr(lm, "hf_device_map", None) or {}).values()))
    if len(placements) > 1 or "disk" in placements:
        raise ValueError(
            f"the model's device_map spreads it over {sorted(placements)}; load it on one device per process, "
            "and use FSDP2 if its weights do not fit"
        )
    chunked = [*(tower.modules() if tower is not None else ()), lm.get_output_embeddings()]
    is_zero3 = hasattr(next(lm.parameters()), "ds_id")
    if is_zero3 or any(isinstance(module, FullyShardedDataParallel) for module in chunked):
        raise TypeError(
            "FSDP1 and DeepSpeed ZeRO-3 would hang when ranks run the tower or the head in different numbers of "
            "chunks; use FSDP2 (fully_shard) or DDP"
        )


def per_sequence_method(model: nn.Module, embedding: nn.Module) -> str | None:
    """Name a training method in use that works on each whole sequence of a batch, and so not on a pack."""
    if embedding.training and getattr(embedding, "neftune_noise_alpha", None):
        return "NEFTune"  # each sequence gets noise of its own, scaled by the padded length
    for module in model.modules():
        if any("adapter_names" in getattr(hook, "keywords", ()) for hook in module._forward_pre_hooks.values()):
            return "adapter_names"  # PEFT takes the argument out of the call, and hands it to its layers by hooks
        for config in (vars(module).get("peft_config") or vars(module).get("_peft_config") or {}).values():
            if config.is_prompt_learning:
                return "PEFT prompt learning"
            if getattr(config, "alora_invocation_tokens", None):
                return "activated LoRA"
    return None


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype that autocast has on this device now, or None if it is off."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def fsdp_dtypes(model: nn.Module) -> list[torch.dtype]:
    """List the distinct dtypes that FSDP's mixed precision gathers weights in, with the outermost unit's first."""
    units = (module for module in model.modules() if isinstance(module, FSDPModule))
    return list(dict.fromkeys(filter(None, (unit._get_fsdp_state()._mp_policy.param_dtype for unit in units))))


def autocast_of(model: nn.Module) -> AbstractContextManager[object]:
    """Return the autocast that Accelerate will enter inside the model's call, so that a job is planned under it."""
    if accelerate.is_initialized() and any("_original_forward" in vars(module) for module in model.modules()):
        return get_mixed_precision_context_manager(native_amp=True)
    return nullcontext()


def compute_device(module: nn.Module) -> torch.device:
    parameter = next(module.parameters())
    if isinstance(parameter, DTensor) and parameter.device_mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())  # the shard itself may be offloaded
    return parameter.device


def gathers_per_call(module: nn.Module) -> bool:
    """Tell whether calling it communicates, so that all ranks must call it equally often."""
    return any(isinstance(inner, FSDPModule) for inner in module.modules())


def fsdp_groups(model: nn.Module) -> list[Communicator]:
    """Return the groups for `check_ranks` that connect all ranks over which the model is sharded."""
    units = (module for module in model.modules() if isinstance(module, FSDPModule))
    # Parameters tell their mesh only while they are sharded.
    mesh = next((group.mesh_info.mesh for unit in units for group in parameter_groups(unit)), None)
    if mesh is None or mesh.size() == 1:
        return []
    if mesh.ndim > 1 and mesh.size() == dist.get_world_size():
        return [Communicator(None)]
    return [Communicator(group) for group in mesh.get_all_groups()]

"""Gradients that several backward passes add up, under the wrappers that reduce them across ranks.

FSDP2 reduces in each backward pass, and needs no help. DDP expects one backward pass for each forward, which reaches
every trained parameter. So the prompts and the waves run on the module inside it, and one last call has it reduce.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed._composable.contract import _get_registry
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from vlkernels.backends.transformers.protocol import Parts


def unsupported_wrapper(model: nn.Module, lm: nn.Module, parts: Parts) -> str | None:
    """Name a wrapper under which a prompt's backward pass cannot wait for its completions'."""
    ddp = ddp_of(model)
    if ddp is not None and (ddp.static_graph or ddp.mixed_precision or ddp._delay_all_reduce_params):
        return "DDP's static_graph, mixed_precision or delayed parameters"
    if ddp is not None and not any(module is lm for module in ddp.modules()):
        return "DDP around a part of the model"
    for module in model.modules():
        if isinstance(module, FullyShardedDataParallel) or type(module).__module__.startswith("deepspeed."):
            return "FSDP1 or DeepSpeed"
        if "replicate" in (_get_registry(module) or ()):
            return "torch.distributed's replicate()"
    inside = parts.decoder.modules()
    is_compiled = any(module._compiled_call_impl or "_orig_mod" in module._modules for module in inside)
    return "compiled decoder layers" if is_compiled and parts.has_chunked_tower else None


def ddp_of(model: nn.Module) -> DistributedDataParallel | None:
    return next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)


def inside_ddp(model: nn.Module) -> nn.Module:
    return model if (ddp := ddp_of(model)) is None else ddp.module


def reduce_gradients(ddp: DistributedDataParallel) -> None:
    """Have DDP average the gradients that the parameters hold, unless the caller is within its `no_sync`."""
    if ddp.require_backward_grad_sync and any(parameter.requires_grad for parameter in ddp.parameters()):
        with torch.enable_grad():
            ddp(vlk_job=_ReachParameters(ddp))["zero"].backward()


def reshard(model: nn.Module) -> None:
    """A forward pass that gets no backward leaves weights gathered, and those would miss the optimizer's step."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def fill_missing_gradients(model: nn.Module) -> None:
    """Give the zeros that a backward pass would. With None, an optimizer would skip its momentum and weight decay."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)


class _ReachParameters:
    """Runs as a job does, and returns a zero that depends on every trained parameter."""

    def __init__(self, model: nn.Module) -> None:
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def run(self, lm: nn.Module) -> dict[str, Any]:
        return {"zero": sum(parameter.flatten()[:0].sum().float() for parameter in self._trained)}

"""The peak memory of an update with fp32 weights under autocast.

Autocast ignores meta tensors, so this traces fake CPU tensors under the CPU's autocast.
"""

from copy import deepcopy
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves

import vlkernels as vlk
from instruments.meter import Meter
from instruments.reference_workload import reference_group


class _FakeMeter(Meter):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor):
                self.track(tensor)
        return result


def _on_the_cpu(model: nn.Module) -> nn.Module:
    """`Module.to_empty` cannot swap fake tensors in."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
    return model


def autocast_peak(model: nn.Module, frames: int, updates: int = 1, **options: Any) -> int:
    """Return the last update's peak bytes on a model of meta tensors, beyond its weights and earlier gradients."""
    model, group = deepcopy(model), reference_group(frames, "meta")
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        patch("vlkernels.runtime.offload._blocks_of", lambda _: ()),  # they would count, as they are on the CPU too
    ):
        vlk.patch(_on_the_cpu(model).train(), **options)
        pixels = torch.empty(group.prompt["pixel_values_videos"].shape)
        prompt = group.prompt | {"pixel_values_videos": pixels}
        for _ in range(updates):
            gradients: list[Tensor] = [weight.grad for weight in model.parameters() if weight.grad is not None]
            with (
                _FakeMeter([*model.parameters(), *model.buffers(), *gradients, pixels]) as meter,
                patch("vlkernels.ops.choice.on_gpu", lambda _: True),
            ):
                with torch.autocast("cpu", torch.bfloat16):
                    logprobs = vlk.completion_logprobs(model, [prompt], [group.completions])
                logprobs.sum().backward()
    return meter.peak

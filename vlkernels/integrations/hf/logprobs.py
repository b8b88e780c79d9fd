"""`completion_logprobs`: prompts with their completions, through the model as the trainer holds it."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from vlkernels.integrations.hf.fallback import unsupported_model
from vlkernels.integrations.hf.inputs import pack_completions
from vlkernels.integrations.hf.job import Request, plan_job
from vlkernels.integrations.hf.patching import find_host, reclaim_forward
from vlkernels.integrations.hf.replacement import Settings, settings_of
from vlkernels.integrations.hf.wrappers import check_wrappers


def completion_logprobs(
    model: nn.Module, prompts: Any, completions: Any, temperature: float, entropy: bool, aux_loss: bool
) -> Tensor | tuple[Tensor, ...]:
    host, settings = patched_host(model, "completion_logprobs")

    def read() -> Request:
        if not isinstance(temperature, Real) or not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be a positive number, got {temperature!r}; use 1.0 for greedy rollouts")
        if aux_loss and not any(hasattr(layer.mlp, "gate") for layer in host.model.language_model.layers):
            raise ValueError("return_aux_loss needs a mixture of experts, and this model is dense; leave it out")
        check_model(model, host, "completion_logprobs")
        pack, predictors, targets = pack_completions(prompts, completions, host.config, settings)
        return Request(pack, predictors, targets, float(temperature), entropy, aux_loss)

    # Planned out here, so that bad input never leaves DDP or FSDP halfway through a forward.
    result = model(vlk_job=plan_job(read, model, host.model, host.lm_head, settings))
    # Copies, because autograd forbids editing one of several views in place.
    answers = [part.to(torch.float32, copy=True) for part in result["scores"].unbind(-1)]
    answers += [result["aux_loss"]] if aux_loss else []
    return answers[0] if len(answers) == 1 else tuple(answers)


def patched_host(model: nn.Module, caller: str) -> tuple[Any, Settings]:
    host = find_host(model)
    if (settings := settings_of(host)) is None:
        raise ValueError(f"{caller} needs a patched model; call vlkernels.patch(model) first")
    reclaim_forward(host, settings)
    return host, settings


def check_model(model: nn.Module, host: Any, caller: str) -> None:
    if reason := unsupported_model(model, host.model):
        raise ValueError(f"{caller} does not serve {reason}; turn it off, or call the model itself")
    check_wrappers(host)

"""`completion_logprobs` and `trajectory_logprobs`, through the model as the trainer holds it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vlkernels.integrations.hf.fallback import unsupported_setup
from vlkernels.integrations.hf.job import ModelJob, plan_model_job
from vlkernels.integrations.hf.parts import ModelParts, find_lm
from vlkernels.integrations.hf.patching import reclaim_forward
from vlkernels.integrations.hf.replacement import PatchSettings, settings_of
from vlkernels.integrations.hf.wrappers import check_wrappers
from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.pack import Pack
from vlkernels.packing.sample import pack_samples
from vlkernels.runtime.inputs import checked_temperature, pack_completions
from vlkernels.runtime.job import Request
from vlkernels.runtime.trajectories import read_trajectories

Packer = Callable[[Architecture, PatchSettings], tuple[Pack, Ints, Ints]]  # the pack, predictors and targets


def completion_logprobs(model: nn.Module, prompts: Any, completions: Any, *options: Any) -> Any:
    def pack(architecture: Architecture, settings: PatchSettings) -> tuple[Pack, Ints, Ints]:
        return pack_completions(prompts, completions, architecture, settings.cp_size, settings.warn_once)

    return _logprobs(model, "completion_logprobs", pack, *options)


def trajectory_logprobs(model: nn.Module, trajectories: Any, loss_masks: Any, *options: Any) -> Any:
    def pack(architecture: Architecture, settings: PatchSettings) -> tuple[Pack, Ints, Ints]:
        samples = read_trajectories(trajectories, loss_masks, architecture)
        packed = pack_samples(samples, architecture, settings.cp_size, noun="trajectory")
        return packed.pack, packed.predictors, packed.targets

    return _logprobs(model, "trajectory_logprobs", pack, *options)


def _logprobs(
    model: nn.Module, caller: str, pack: Packer, temperature: float, entropy: bool, aux_loss: bool
) -> Tensor | tuple[Tensor, ...]:
    lm, parts, settings = patched_lm(model, caller)

    def build() -> ModelJob:
        divisor = checked_temperature(temperature)
        if aux_loss and not any(hasattr(layer.mlp, "gate") for layer in parts.decoder.layers):
            raise ValueError("return_aux_loss needs a mixture of experts, and this model is dense; leave it out")
        check_setup(model, lm, parts, caller)
        request = Request(*pack(parts.architecture, settings), divisor, entropy, aux_loss)
        return ModelJob(request, parts, settings)

    # Planned out here, so that bad input never leaves DDP or FSDP halfway through a forward.
    result = model(vlk_job=plan_model_job(build, model, parts, lm.lm_head, settings))
    # Copies, because autograd forbids editing one of several views in place.
    answers = [part.to(torch.float32, copy=True) for part in result["scores"].unbind(-1)]
    answers += [result["aux_loss"]] if aux_loss else []
    return answers[0] if len(answers) == 1 else tuple(answers)


def patched_lm(model: nn.Module, caller: str) -> tuple[Any, ModelParts, PatchSettings]:
    lm = find_lm(model)
    if (settings := settings_of(lm)) is None:
        raise ValueError(f"{caller} needs a patched model; call vlkernels.patch(model) first")
    reclaim_forward(lm, settings)
    return lm, ModelParts(lm.model), settings


def check_setup(model: nn.Module, lm: Any, parts: ModelParts, caller: str) -> None:
    if reason := unsupported_setup(model, parts):
        raise ValueError(f"{caller} does not serve {reason}; turn it off, or call the model itself")
    check_wrappers(lm, parts.tower)

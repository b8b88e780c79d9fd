"""`completion_logprobs` and `trajectory_logprobs`, through the model as the trainer holds it."""

from typing import Any

from torch import nn

from vlkernels.integrations.hf.fallback import unsupported_setup
from vlkernels.integrations.hf.job import ModelJob, plan_model_job
from vlkernels.integrations.hf.parts import ModelParts, find_lm
from vlkernels.integrations.hf.patching import reclaim_forward
from vlkernels.integrations.hf.replacement import PatchSettings, settings_of
from vlkernels.integrations.hf.wrappers import check_wrappers
from vlkernels.runtime.scoring import Scoring, answers, completion_packer, trajectory_packer


def completion_logprobs(model: nn.Module, prompts: Any, completions: Any, *options: Any) -> Any:
    return _logprobs(model, "completion_logprobs", Scoring(completion_packer(prompts, completions), *options))


def trajectory_logprobs(model: nn.Module, trajectories: Any, loss_masks: Any, *options: Any) -> Any:
    return _logprobs(model, "trajectory_logprobs", Scoring(trajectory_packer(trajectories, loss_masks), *options))


def _logprobs(model: nn.Module, caller: str, scoring: Scoring) -> Any:
    result = model(vlk_job=plan_scoring(model, caller, scoring))
    return answers(result["scores"], *([result["aux_loss"]] if scoring.aux_loss else []))


def plan_scoring(model: nn.Module, caller: str, scoring: Scoring) -> ModelJob:
    """Before the model is called, so that bad input never leaves DDP or FSDP halfway through a forward."""
    lm, parts, settings = patched_lm(model, caller)

    def build() -> ModelJob:
        if scoring.aux_loss and not any(hasattr(layer.mlp, "gate") for layer in parts.decoder.layers):
            raise ValueError("return_aux_loss needs a mixture of experts, and this model is dense; leave it out")
        check_setup(model, lm, parts, caller)
        return ModelJob(scoring.request(parts.architecture, settings.cp_size, settings.warn_once), parts, settings)

    return plan_model_job(build, model, parts, lm.lm_head, settings)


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

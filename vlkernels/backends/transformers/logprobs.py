"""`completion_logprobs` and `trajectory_logprobs`, through the model as the trainer holds it."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from vlkernels.backends.transformers.job import ModelJob, plan_model_job
from vlkernels.backends.transformers.parts import find_lm, parts_of
from vlkernels.backends.transformers.patching import reclaim_forward
from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings, settings_of
from vlkernels.backends.transformers.wrappers import check_wrappers, per_sequence_method
from vlkernels.runtime.scoring import Scoring, answers, completion_packer, trajectory_packer


def completion_logprobs(model: nn.Module, prompts: Any, completions: Any, *options: Any) -> Any:
    return _logprobs(model, "completion_logprobs", Scoring(completion_packer(prompts, completions), *options))


def trajectory_logprobs(model: nn.Module, trajectories: Any, loss_masks: Any, *options: Any) -> Any:
    return _logprobs(model, "trajectory_logprobs", Scoring(trajectory_packer(trajectories, loss_masks), *options))


def _logprobs(model: nn.Module, caller: str, scoring: Scoring) -> Any:
    result = model(vlk_job=plan_scoring(model, caller, scoring))
    return answers(result["logprobs"], *([result["aux_loss"]] if scoring.aux_loss else []))


def plan_scoring(model: nn.Module, caller: str, scoring: Scoring) -> ModelJob:
    """Before the model is called, so that bad input never leaves DDP or FSDP halfway through a forward."""
    lm, parts, settings = patched_lm(model, caller)

    def build() -> ModelJob:
        if scoring.aux_loss and not parts.has_balance_loss():
            raise ValueError("return_aux_loss needs a mixture of experts, and this model is dense; leave it out")
        check_setup(model, lm, parts, caller)
        return ModelJob(scoring.request(parts.architecture, settings.cp_size, settings.warn_once), parts, settings)

    return plan_model_job(build, model, parts, parts.head, settings)


def check_model(model: nn.Module) -> None:
    """Make a generic model's check on first use now, so that a trainer learns of a refusal as it starts."""
    patched_lm(model, "check_model")[1].check_on_first_use(model)


def patched_lm(model: nn.Module, caller: str) -> tuple[PreTrainedModel, Parts, PatchSettings]:
    lm = find_lm(model)
    if (settings := settings_of(lm)) is None:
        raise ValueError(f"{caller} needs a patched model; call vlkernels.patch(model) first")
    reclaim_forward(lm, settings)
    return lm, parts_of(lm), settings


def check_setup(model: nn.Module, lm: PreTrainedModel, parts: Parts, caller: str) -> None:
    if reason := parts.unsupported_setup() or per_sequence_method(model, parts.embedding):
        raise ValueError(f"{caller} does not support {reason}; turn it off, or call the model itself")
    check_wrappers(lm, parts.tower)

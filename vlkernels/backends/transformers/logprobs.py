"""`completion_logprobs` and `trajectory_logprobs`, through the model as the trainer holds it."""

from typing import Any

from torch import nn

from vlkernels.backends.transformers.fallback import unsupported_setup
from vlkernels.backends.transformers.job import ModelJob, check_once, plan_model_job
from vlkernels.backends.transformers.parts import ModelParts, Parts, find_lm, head_of, parts_of
from vlkernels.backends.transformers.patching import reclaim_forward
from vlkernels.backends.transformers.replacement import PatchSettings, settings_of
from vlkernels.backends.transformers.wrappers import check_wrappers, unsupported_adapter, unsupported_noise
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
        if scoring.aux_loss:
            _check_balance_loss(parts)
        check_setup(model, lm, parts, caller)
        return ModelJob(scoring.request(parts.architecture, settings.cp_size, settings.warn_once), parts, settings)

    return plan_model_job(build, model, parts, head_of(lm, parts), settings)


def check_model(model: nn.Module) -> None:
    """Make a generic model's check on first use now, so that a trainer learns of a refusal as it starts."""
    check_once(model, patched_lm(model, "check_model")[1])


def _check_balance_loss(parts: Parts) -> None:
    if isinstance(parts, ModelParts):
        is_sparse = any(hasattr(layer.mlp, "gate") for layer in parts.decoder.layers)
    elif (is_sparse := parts.architecture.experts_per_token > 0) and not parts.findings.has_balance_loss:
        fix = "leave return_aux_loss out, or set the trainer's router_aux_loss_coef to 0"
        raise parts.refusal("it does not compute the usual load-balancing loss from its router logits", fix)
    if not is_sparse:
        raise ValueError("return_aux_loss needs a mixture of experts, and this model is dense; leave it out")


def patched_lm(model: nn.Module, caller: str) -> tuple[Any, Parts, PatchSettings]:
    lm = find_lm(model)
    if (settings := settings_of(lm)) is None:
        raise ValueError(f"{caller} needs a patched model; call vlkernels.patch(model) first")
    reclaim_forward(lm, settings)
    return lm, parts_of(lm), settings


def check_setup(model: nn.Module, lm: Any, parts: Parts, caller: str) -> None:
    if isinstance(parts, ModelParts):
        reason = unsupported_setup(model, parts)
    else:
        parts.check_wrappers()
        reason = unsupported_noise(parts.embedding) or unsupported_adapter(model)
    if reason:
        raise ValueError(f"{caller} does not serve {reason}; turn it off, or call the model itself")
    check_wrappers(lm, parts.tower)

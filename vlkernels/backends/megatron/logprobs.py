"""`completion_logprobs`, `trajectory_logprobs` and `encode_prompt`, on a Megatron model."""

from collections.abc import Mapping, Sequence
from typing import Any
from warnings import warn

import torch
from torch import Tensor, nn

from vlkernels.backends.megatron.advice import reasons_not_to_pack
from vlkernels.backends.megatron.micro_batches import row_multiple
from vlkernels.backends.megatron.runner import runner_of
from vlkernels.runtime.encoding import check_prompt, prompt_packer, with_features
from vlkernels.runtime.job import Job, Request
from vlkernels.runtime.scoring import Scoring, answers, completion_packer, trajectory_packer
from vlkernels.runtime.tower_code import why_unrepeatable
from vlkernels.runtime.tower_state import is_frozen


def completion_logprobs(
    model: nn.Module,
    prompts: Sequence[Mapping[str, Any]],
    completions: Sequence[Sequence[Tensor]],
    temperature: float = 1.0,
    *,
    return_entropy: bool = False,
) -> Any:
    """As `vlkernels.completion_logprobs`, for a model from `patch_provider`, bare or in Megatron's wrappers.

    Every rank of TP x CP passes the same input and gets the whole result. A pipeline stage other than the last gets
    its hidden states, for the schedule to send on. A MoE's balance loss joins the backward pass, as Megatron's does.
    """
    return _logprobs(model, Scoring(completion_packer(prompts, completions), temperature, return_entropy))


def trajectory_logprobs(
    model: nn.Module,
    trajectories: Sequence[Mapping[str, Any]],
    loss_masks: Sequence[Tensor],
    temperature: float = 1.0,
    return_entropy: bool = False,
) -> Any:
    """As `vlkernels.trajectory_logprobs`, on the terms of this module's `completion_logprobs`."""
    return _logprobs(model, Scoring(trajectory_packer(trajectories, loss_masks), temperature, return_entropy))


@torch.no_grad()
def encode_prompt(model: nn.Module, prompt: Mapping[str, Any]) -> Any:
    """As `vlkernels.encode_prompt`, on every rank of TP x CP. A pipeline stage without the tower keeps the prompt."""
    runner = runner_of(model)
    if (tower := runner.tower()) is None or not is_frozen(tower) or why_unrepeatable(tower, trust_new_hooks=True):
        check_prompt(prompt)
        return prompt
    job = plan_scoring(model, Scoring(prompt_packer(prompt)))
    features = job.encode_only(runner.encode)
    return (
        prompt if why_unrepeatable(tower) else with_features(prompt, job.request.pack.clips, features, job.shard.device)
    )


def _logprobs(model: nn.Module, scoring: Scoring) -> Any:
    output = model(vlk_job=plan_scoring(model, scoring))
    return answers(output) if runner_of(model).gpt.post_process else output


def plan_scoring(model: nn.Module, scoring: Scoring) -> Job:
    runner = runner_of(model)
    config, parallelism = runner.gpt.config, runner.parallelism

    def request() -> Request:
        if reasons := reasons_not_to_pack(vars(config), prefix=""):
            raise ValueError(f"a pack cannot run, because {' and '.join(reasons)}; change that, or call the model")
        if runner.gpt.position_embedding_type == "mrope" and runner.architecture.position_axes == 1:
            raise ValueError("a pack needs plain RoPE on a model without a tower; set position_embedding_type='rope'")
        if config.pipeline_model_parallel_size > 1 and not config.variable_seq_lengths:
            raise ValueError("packs differ in length, so a pipeline needs variable_seq_lengths=True; set it")
        return scoring.request(runner.architecture, parallelism.size, warn, row_multiple(config, parallelism))

    return runner.plan(request)

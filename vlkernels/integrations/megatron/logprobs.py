"""`completion_logprobs` and `trajectory_logprobs`, on a Megatron model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from warnings import warn

import torch
from torch import Tensor, nn

from vlkernels.integrations.megatron.advice import reasons_not_to_pack
from vlkernels.integrations.megatron.micro_batches import row_multiple
from vlkernels.integrations.megatron.runner import runner_of
from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.pack import Pack, padded
from vlkernels.packing.sample import pack_samples
from vlkernels.runtime.inputs import checked_temperature, pack_completions
from vlkernels.runtime.job import Request
from vlkernels.runtime.trajectories import read_trajectories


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

    def pack(architecture: Architecture, ranks: int) -> tuple[Pack, Ints, Ints]:
        return pack_completions(prompts, completions, architecture, ranks, warn)

    return _logprobs(model, pack, temperature, return_entropy)


def trajectory_logprobs(
    model: nn.Module,
    trajectories: Sequence[Mapping[str, Any]],
    loss_masks: Sequence[Tensor],
    temperature: float = 1.0,
    return_entropy: bool = False,
) -> Any:
    """As `vlkernels.trajectory_logprobs`, on the terms of this module's `completion_logprobs`."""

    def pack(architecture: Architecture, ranks: int) -> tuple[Pack, Ints, Ints]:
        samples = read_trajectories(trajectories, loss_masks, architecture)
        packed = pack_samples(samples, architecture, ranks, noun="trajectory")
        return packed.pack, packed.predictors, packed.targets

    return _logprobs(model, pack, temperature, return_entropy)


def _logprobs(
    model: nn.Module, pack: Callable[[Architecture, int], tuple[Pack, Ints, Ints]], temperature: float, entropy: bool
) -> Tensor | tuple[Tensor, ...]:
    runner = runner_of(model)
    config, parallelism = runner.gpt.config, runner.parallelism

    def request() -> Request:
        if reasons := reasons_not_to_pack(vars(config), prefix=""):
            raise ValueError(f"a pack cannot run, because {' and '.join(reasons)}; change that, or call the model")
        if runner.gpt.position_embedding_type == "mrope" and runner.architecture.position_axes == 1:
            raise ValueError("a pack needs plain RoPE on a model without a tower; set position_embedding_type='rope'")
        if config.pipeline_model_parallel_size > 1 and not config.variable_seq_lengths:
            raise ValueError("packs differ in length, so a pipeline needs variable_seq_lengths=True; set it")
        shared, predictors, targets = pack(runner.architecture, parallelism.size)
        whole = padded(shared, row_multiple(config, parallelism))
        return Request(whole, predictors, targets, checked_temperature(temperature), entropy)

    output = model(vlk_job=runner.plan(request))
    if not runner.gpt.post_process:
        return output
    # Copies, because autograd forbids editing one of several views in place.
    answers = tuple(part.to(torch.float32, copy=True) for part in output.unbind(-1))
    return answers if entropy else answers[0]

"""`completion_logprobs`, `trajectory_logprobs` and `encode_prompt`, on a Megatron model."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from vlkernels.backends import encoding, logprobs
from vlkernels.backends.megatron.backend import MegatronBackend
from vlkernels.backends.protocol import LogprobOptions


def completion_logprobs(
    model: nn.Module,
    prompts: Sequence[Mapping[str, object]],
    completions: Sequence[Sequence[Tensor]],
    temperature: float = 1.0,
    *,
    return_entropy: bool = False,
) -> Any:
    """Do as `vlkernels.completion_logprobs`, for a model from `patch_provider`, bare or in Megatron's wrappers.

    Every rank of TP x CP passes the same input and gets the whole result. A pipeline stage other than the last gets
    its hidden states, for the schedule to send on. A MoE's balance loss joins the backward pass, as Megatron's does.
    """
    options = LogprobOptions(temperature, return_entropy)
    return logprobs.completion_logprobs(MegatronBackend(model), prompts, completions, options)


def trajectory_logprobs(
    model: nn.Module,
    trajectories: Sequence[Mapping[str, object]],
    loss_masks: Sequence[Tensor],
    temperature: float = 1.0,
    return_entropy: bool = False,
) -> Any:
    """Do as `vlkernels.trajectory_logprobs`, on the terms of this module's `completion_logprobs`."""
    options = LogprobOptions(temperature, return_entropy)
    return logprobs.trajectory_logprobs(MegatronBackend(model), trajectories, loss_masks, options)


def encode_prompt(model: nn.Module, prompt: Mapping[str, object]) -> Any:
    """Do as `vlkernels.encode_prompt`, on every rank of TP x CP. A stage without the tower keeps the prompt."""
    return encoding.encode_prompt(MegatronBackend(model), prompt)

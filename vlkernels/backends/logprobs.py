"""`completion_logprobs` and `trajectory_logprobs`, on any backend."""

from collections.abc import Callable

import torch
from torch import Tensor

from vlkernels.backends.protocol import LogprobOptions, ModelBackend, PackOutput
from vlkernels.packing.arguments import read_completions, read_trajectories
from vlkernels.packing.sample import Sample, pack_samples

Logprobs = Tensor | tuple[Tensor, ...]  # alone, or followed by the entropies and the balance loss that were asked for


def completion_logprobs(
    backend: ModelBackend, prompts: object, completions: object, options: LogprobOptions
) -> Logprobs:
    def read() -> list[Sample]:
        return read_completions(prompts, completions, backend.architecture, backend.warn)

    return _logprobs(backend, read, "completion", options)


def trajectory_logprobs(
    backend: ModelBackend, trajectories: object, masks: object, options: LogprobOptions
) -> Logprobs:
    def read() -> list[Sample]:
        return read_trajectories(trajectories, masks, backend.architecture)

    return _logprobs(backend, read, "trajectory", options)


def _logprobs(backend: ModelBackend, read: Callable[[], list[Sample]], noun: str, options: LogprobOptions) -> Logprobs:
    # The job is planned before the model is called, so that bad input never leaves DDP or FSDP halfway through.
    job = backend.plan(lambda: pack_samples(read(), backend.architecture, backend.ranks, noun=noun), options)
    output = backend.read_output(backend.model(vlk_job=job))
    return columns_of(output) if backend.is_last_stage else output.values


def columns_of(output: PackOutput) -> Logprobs:
    # Copies, because autograd forbids editing one of several views in place.
    results = [column.to(torch.float32, copy=True) for column in output.values.unbind(-1)]
    if output.aux_loss is not None:
        results.append(output.aux_loss)
    return results[0] if len(results) == 1 else tuple(results)

"""Sampling a generation's completions, a group at a time."""

from copy import copy
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from vlkernels.backends.transformers.wrappers import gathers_per_call
from vlkernels.generation.sampling import SamplingOptions, sample_group
from vlkernels.integrations import vllm
from vlkernels.integrations.trl.generation import Generation


def sample_groups(trainer: Any, generation: Generation) -> list[list[int]]:
    """A completion for each of the CP group's rows."""
    model, completions = trainer.model, {}
    top_k = trainer.top_k if trainer.top_k and trainer.top_k > 0 else None
    options = SamplingOptions(1, 1, trainer.temperature, top_k, trainer.top_p, trainer.eos_token_ids, None, True)
    for index, prompt in enumerate(generation.prompts):
        rows = [row for row, its in enumerate(generation.pooled_rows) if its == index]
        group = sample_group(model, prompt, replace(options, n=len(rows), max_new_tokens=trainer.max_completion_length))
        completions.update({row: tokens.tolist() for row, tokens in zip(rows, group.tokens, strict=True)})
    if gathers_per_call(model):  # FSDP keeps the ranks in step, so those with fewer groups make idle calls
        idle = {"input_ids": torch.tensor([trainer.eos_token_ids[:1]])}
        for _ in range(generation.most_prompts - len(generation.prompts)):
            sample_group(model, idle, options)
    return [completions[row] for row in range(len(completions))]


def engine_requests(processor: Any, generation: Generation) -> list[dict[str, Any]]:
    """For this rank's rows. Those of a group are one object, and so are sent once where TRL gathers them."""
    requests = {}
    for index in set(generation.rows):
        prompt = generation.prompts[index]
        is_text = not prompt.keys() & {"pixel_values", "pixel_values_videos"}
        ids = {"prompt_token_ids": prompt["input_ids"][0].tolist()}
        requests[index] = (ids if is_text else vllm.video_request(processor, prompt)) | {"expected": ids}
    return [requests[index] for index in generation.rows]


class GroupedEngine:
    """Stands in for TRL's `LLM`, to which TRL passes no video.

    TRL hands on whatever it is given as a row's ids, so `engine_requests` travel in their place.
    """

    def __init__(self, llm: Any) -> None:
        self._llm = llm

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def generate(self, prompts: Any, sampling_params: Any = None, **options: Any) -> Any:
        carried = [row.get("prompt_token_ids") if isinstance(row, dict) else None for row in prompts]
        if not all(isinstance(request, dict) for request in carried):  # a rollout_func's own call
            return self._llm.generate(prompts, sampling_params, **options)
        requests, expected, params = [], [], []
        for _, same in groupby(carried, id):
            first, *others = same
            requests.append(dict(first))  # type: ignore[arg-type]
            expected.append(requests[-1].pop("expected")["prompt_token_ids"])
            params.append(copy(sampling_params))
            params[-1].n = 1 + len(others)
        outputs = self._llm.generate(requests, params, **options)
        for output, ids in zip(outputs, expected, strict=True):
            if list(output.prompt_token_ids) != ids:
                raise ValueError(
                    f"vLLM made other ids of a prompt ({len(output.prompt_token_ids):,}) than the trainer's processor "
                    f"({len(ids):,}); pass the processor that is saved with the model as processing_class"
                )
        return outputs

"""Giving TRL's colocated vLLM the videos, with one request for each group."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from itertools import groupby
from typing import TYPE_CHECKING

from vlkernels.integrations import vllm
from vlkernels.training.prompt_loader import Prompt

if TYPE_CHECKING:
    from transformers import ProcessorMixin
    from vllm import LLM, RequestOutput, SamplingParams


def carried_requests(processor: ProcessorMixin, prompts: Sequence[Prompt]) -> list[dict[str, object]]:
    """Return a request for each row. Those of a group are one object, and so are sent once where TRL gathers them."""
    requests = {}
    for key, prompt in {id(prompt): prompt for prompt in prompts}.items():
        is_text = not prompt.keys() & {"pixel_values", "pixel_values_videos"}
        ids = {"prompt_token_ids": prompt["input_ids"][0].tolist()}
        requests[key] = (ids if is_text else vllm.video_request(processor, prompt)) | {"expected": ids}
    return [requests[id(prompt)] for prompt in prompts]


class GroupedEngine:
    """Stands in for TRL's `LLM`, to which TRL passes no video.

    TRL hands on whatever it is given as a row's ids, so `carried_requests` travel in their place.
    """

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def __getattr__(self, name: str) -> object:
        return getattr(self._llm, name)

    def generate(
        self, prompts: Sequence[object], sampling_params: SamplingParams = None, **options: object
    ) -> list[RequestOutput]:
        """Send one request for each group, and check that the engine has made the trainer's ids of it."""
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

"""Comparing the prompts that ms-swift's engine ran with those that its trainer will."""

from collections.abc import Sequence

import numpy as np
from swift.infer_engine.protocol import RolloutInferRequest, RolloutOutput

from vlkernels.generation.rollout_check import check_prompt_ids
from vlkernels.integrations.swift.samples import Media

_SHOWN_CHARACTERS = 200  # of a request's videos, which may be base64
_FOR_A_SERVER = ". Start `swift rollout` with the trainer's FPS and VIDEO variables, --template and --system"


def check_engine_prompts(
    media: Media, requests: Sequence[RolloutInferRequest], outputs: Sequence[RolloutOutput], vllm_mode: str
) -> None:
    for request, output in zip(requests, outputs, strict=True):
        if output.messages is None:  # or the server ran further turns, and reports the prompt of its last
            ours, theirs = media.template.encode(request)["input_ids"], output.response.prompt_token_ids
            try:
                check_prompt_ids(np.array(ours), np.array(theirs), media.processor, _name_of(request))
            except ValueError as error:
                raise ValueError(f"vlkernels: {error}{_FOR_A_SERVER if vllm_mode == 'server' else ''}") from None


def _name_of(request: RolloutInferRequest) -> str:
    return f"the prompt of {str(request.videos)[:_SHOWN_CHARACTERS]}" if request.videos else "a prompt"

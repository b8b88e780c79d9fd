"""Checking what a user's `rollout_func` returns against the prompts and pixels that it will be trained with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from vlkernels.integrations.trl.intake import LoadedRows
from vlkernels.training.prompt_loader import Prompt

PerRow = Sequence[Sequence[int]]


def prompts_of(loaded: LoadedRows, prompt_ids: PerRow) -> tuple[list[str], list[Prompt]]:
    """Return each row's key and prompt. Any ids may stand for text, but those of media have to fit their pixels."""
    keys, prompts = [], []
    for request, given in zip(loaded.requests, prompt_ids, strict=True):
        ids = torch.as_tensor(given, device="cpu")
        prompt = loaded.prompts[request.key] if request.has_media else {"input_ids": ids[None]}
        if not torch.equal(own := prompt["input_ids"][0], ids):
            raise ValueError(
                f"rollout_func gave other prompt_ids ({len(ids):,}) than its messages make ({len(own):,}); "
                "return those of trainer.rollout_prompts"
            )
        keys.append(request.key if request.has_media else xxhash.xxh3_128_hexdigest(ids.numpy().tobytes()))
        prompts.append(prompt)
    return keys, prompts


def episodes_of(
    extras: dict[str, Any], prompts: list[Prompt], completions: PerRow, env_masks: PerRow | None
) -> list[Prompt]:
    """Take `episodes` out of the function's other results. A row without one has only its prompt's media."""
    episodes = extras.pop("episodes", None) if _holds_prompts(extras.get("episodes")) else None
    if episodes is None:
        return prompts
    if env_masks is None or len(episodes) != len(prompts):
        raise ValueError(
            f"rollout_func gave {len(episodes)} episodes for {len(prompts)} prompts"
            f"{', and no env_mask' if env_masks is None else ''}; return an episode and an env_mask for each"
        )
    for row, (episode, prompt, completion) in enumerate(zip(episodes, prompts, completions, strict=True)):
        whole = np.concatenate([prompt["input_ids"][0].numpy(), np.asarray(completion)])
        if not np.array_equal(torch.as_tensor(episode["input_ids"]).cpu().ravel(), whole):
            raise ValueError(
                f"episode {row} of rollout_func is not its prompt_ids and then its completion_ids; return the last "
                "result of vlkernels.append_turn, and as the completion all its ids after the prompt's"
            )
    return [dict(episode) for episode in episodes]


def _holds_prompts(value: object) -> bool:
    """Tell the episodes from a column of that name that is meant for the rewards."""
    return isinstance(value, Sequence) and any(isinstance(one, Mapping) and "input_ids" in one for one in value)

"""A planned run's model and samples, for a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from math import prod
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers

from instruments.reference_workload import config_of, reference_group
from vlkernels.models.sizes import ModelSizes
from vlkernels.packing.clips import Clip
from vlkernels.packing.prompt import Prompt
from vlkernels.packing.sample import Sample
from vlkernels.planner.run import RunSpec
from vlkernels.runtime.checkpoint_policy import Budget

_IMAGE, _VIDEO = 1, 2  # the processor's token types


class Trace(NamedTuple):
    peak: int
    step: int | None = None  # the checkpoint level that the runtime chose
    flops: int = 0


def planned_config(model: ModelSizes) -> Any:
    config, net = config_of(model), model.recurrent
    if model.tower.window_patches:
        return _windowed_config(model, config)
    if net is None:
        return config
    text, vision = config.text_config.to_dict(), config.vision_config.to_dict()
    text = {name: size for name, size in text.items() if name.startswith("num_") or name.endswith(("_size", "_dim"))}
    text |= {"linear_num_key_heads": net.key_heads, "linear_num_value_heads": net.value_heads}
    text |= {"max_position_embeddings": model.context, "tie_word_embeddings": model.tied}
    if model.experts:
        text = {name: size for name, size in text.items() if name not in ("num_local_experts", "intermediate_size")}
        text |= {"num_experts": model.experts, "shared_expert_intermediate_size": model.shared_width}
    return (transformers.Qwen3_5MoeConfig if model.experts else transformers.Qwen3_5Config)(
        text_config=text,
        vision_config={name: size for name, size in vision.items() if type(size) is int},
        tie_word_embeddings=model.tied,
        **{name: number for name, number in vars(config).items() if name.endswith("token_id")},
    )


def _windowed_config(model: ModelSizes, config: Any) -> Any:
    """Qwen2.5-VL's, with the sizes and the special tokens of a Qwen3-VL `config`."""
    text, tower = config.text_config.to_dict(), model.tower
    text = {name: size for name, size in text.items() if name.startswith("num_") or name.endswith("_size")}
    text |= {"max_position_embeddings": model.context, "tie_word_embeddings": model.tied}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
    vision = {"depth": tower.depth, "hidden_size": tower.width, "intermediate_size": tower.mlp_width}
    return transformers.Qwen2_5_VLConfig(
        text_config=text,
        vision_config=vision | {"out_hidden_size": model.width},
        tie_word_embeddings=model.tied,
        **{name: number for name, number in vars(config).items() if name.endswith("token_id")},
    )


def planned_samples(run: RunSpec, samples: int) -> list[Sample]:
    """One prompt, and so many different answers to it. Their pixels are on the CPU, and take no memory."""
    config, prompt, tower, digests = config_of(run.model), run.prompt, run.model.tower, count()

    def clip(pairs: int, size: tuple[int, int]) -> Clip:
        grid = (pairs, size[0] // tower.patch, size[1] // tower.patch)
        pixels = torch.zeros(1, 1, dtype=torch.bfloat16).expand(prod(grid), tower.patch_width)
        return Clip(grid, pixels, b"%d" % next(digests))

    image = [config.vision_start_token_id, *[config.image_token_id] * prompt.image_tokens, config.vision_end_token_id]
    start, videos = [1] * prompt.text_tokens, []
    if prompt.frames:
        videos = [clip(prompt.pairs, prompt.size)]
        start = reference_group(prompt.frames, "meta", videos[0].grid[1:], config).prompt["input_ids"][0].tolist()
        if tower.window_patches:  # one run of placeholders, with no timestamps
            start = [image[0], *[config.video_token_id] * prompt.video_tokens, image[-1], *[1] * prompt.text_tokens]
    start, shown = start + image * prompt.images, [clip(1, prompt.image_size) for _ in range(prompt.images)]

    def sample(index: int) -> Sample:
        turn, between = [2 + index] * run.completion_tokens, [1] * run.turn_tokens + image * run.turn_images
        ids = np.array(start + (turn + between) * (run.turns - 1) + turn)
        scored = len(start) + np.flatnonzero(ids[len(start) :] == turn[0])
        types = _IMAGE * (ids == config.image_token_id) + _VIDEO * (ids == config.video_token_id)
        images = shown + [clip(1, prompt.image_size) for _ in range(run.tail_images)]
        return Sample(Prompt(ids, types, images, videos), scored=scored)

    return [sample(index) for index in range(samples)]


@contextmanager
def budget_of(run: RunSpec) -> Iterator[list[int]]:
    """Sets the run's budget as its command does, and collects the steps that the runtime chooses."""
    steps, stock = [], Budget.level_for

    def level_for(*arguments: Any) -> int:
        steps.append(stock(*arguments))
        return steps[-1]

    variables = {"VLKERNELS_ACTIVATION_BUDGET": str(run.budget)}
    with patch.dict("os.environ", variables), patch.object(Budget, "level_for", level_for):
        yield steps

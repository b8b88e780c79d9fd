"""Configs with the published sizes, and the reference workload: 16 completions of 124 tokens on a 720p video."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from vlkernels.cli.workload import GrpoGroup, random_group
from vlkernels.models.sizes import ModelSizes
from vlkernels.planner.model_lookup import BUILT_IN
from vlkernels.planner.run import RunSpec

GRID = (32, 58)  # patches of a 1280x720 frame at 501,760 pixels
GROUP, COMPLETION_TOKENS, LORA_RANK = 16, 124, 32
_OTHER_TEXT_TOKENS = 50


def config_of(model: ModelSizes) -> Any:
    """A Transformers config with these sizes."""
    assert model.tower is not None
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = {
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "intermediate_size": model.mlp_width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "max_position_embeddings": model.context,
        "rope_parameters": rope,
        "tie_word_embeddings": model.tied,
    }
    if model.experts:
        text |= {"num_experts": model.experts, "num_experts_per_tok": model.experts_per_token}
        text |= {"moe_intermediate_size": model.mlp_width}
    levels = (5, 11, 17) if model.tower.depth == 24 else (8, 16, 24)
    return (transformers.Qwen3VLMoeConfig if model.experts else transformers.Qwen3VLConfig)(
        text_config=text,
        vision_config={
            "depth": model.tower.depth,
            "hidden_size": model.tower.width,
            "intermediate_size": model.tower.mlp_width,
            "num_heads": 16,
            "out_hidden_size": model.width,
            "deepstack_visual_indexes": [index for index in levels if index < model.tower.depth],
        },
        image_token_id=151_655,
        video_token_id=151_656,
        vision_start_token_id=151_652,
        vision_end_token_id=151_653,
        tie_word_embeddings=model.tied,
    )


def config_8b(layers: int = 36, tower_depth: int = 27) -> Any:
    model = BUILT_IN["Qwen3-VL-8B"]
    return config_of(replace(model, layers=layers, tower=replace(model.tower, depth=tower_depth)))


def random_model(config: Any, device: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    with torch.device(device):
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)


def reference_group(frames: int, pixels_device: str, grid: tuple[int, int] = GRID, config: Any = None) -> GrpoGroup:
    """Token ids laid out as Qwen's processor does for 2 frames a second, with one token per digit of a timestamp."""
    config = config or config_8b()
    start, video, end = config.vision_start_token_id, config.video_token_id, config.vision_end_token_id
    ids = list(range(1, _OTHER_TEXT_TOKENS // 2 + 1))
    for pair in range(frames // 2):
        timestamp = [*f"<{pair + 0.2:.1f}".encode(), ord("s"), ord(">")]
        ids += [*timestamp, start, *[video] * (grid[0] * grid[1] // 4), end]
    input_ids = torch.tensor([ids + ids[: _OTHER_TEXT_TOKENS // 2]])
    prompt = {
        "input_ids": input_ids,
        "mm_token_type_ids": 2 * (input_ids == video),
        "pixel_values_videos": torch.randn(frames // 2 * grid[0] * grid[1], 1536, device=pixels_device),
        "video_grid_thw": torch.tensor([[frames // 2, *grid]]),
    }
    return random_group(prompt, GROUP, COMPLETION_TOKENS)


def with_pixels_on_cpu(group: GrpoGroup) -> GrpoGroup:
    """Of the same shape, but taking no memory."""
    pixels = torch.zeros(1, 1).expand(group.prompt["pixel_values_videos"].shape)
    return replace(group, prompt=group.prompt | {"pixel_values_videos": pixels})


def planned_group(run: RunSpec, samples: int) -> GrpoGroup:
    """The run's prompt, with its pixels on the meta device, and so many completions."""
    height, width = run.prompt.size
    prompt = reference_group(run.prompt.frames, "meta", (height // 16, width // 16)).prompt
    return random_group(prompt, samples, run.completion_tokens)

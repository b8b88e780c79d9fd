"""Qwen3-VL-8B's published sizes, and the reference workload: 16 completions of 124 tokens on a 720p video."""

from typing import Any

import torch
import transformers

from vlkernels.cli.workload import Group, random_group

GRID = (32, 58)  # patches of a 1280x720 frame at 501,760 pixels
GROUP, COMPLETION_TOKENS, LORA_RANK = 16, 124, 32
_OTHER_TEXT_TOKENS = 50


def config_8b(layers: int = 36, tower_depth: int = 27) -> Any:
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    return transformers.Qwen3VLConfig(
        text_config={
            "vocab_size": 151_936,
            "hidden_size": 4096,
            "intermediate_size": 12_288,
            "num_hidden_layers": layers,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 262_144,
            "rope_parameters": rope,
        },
        vision_config={
            "depth": tower_depth,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_heads": 16,
            "out_hidden_size": 4096,
            "deepstack_visual_indexes": [index for index in (8, 16, 24) if index < tower_depth],
        },
        image_token_id=151_655,
        video_token_id=151_656,
        vision_start_token_id=151_652,
        vision_end_token_id=151_653,
        tie_word_embeddings=False,
    )


def random_model(config: Any, device: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    with torch.device(device):
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)


def reference_group(frames: int, pixels_device: str, grid: tuple[int, int] = GRID, config: Any = None) -> Group:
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

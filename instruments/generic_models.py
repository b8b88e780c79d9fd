"""Small random models of no tuned family, each with a maker of its prompts, for the tests and the benchmarks."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as tf

IMAGE, START, END, VIDEO, VIDEO_START, VIDEO_END = range(100, 106)
TEXT = {
    **{"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "initializer_range": 0.1},
    **{"bos_token_id": 1, "eos_token_id": 2},
}
VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"image_size": 16, "patch_size": 4}
_GRID_VIT = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_GRID_VIT |= {"patch_size": 4}

Prompt = dict[str, Any]


def _rope(sections: list[int], **more: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, **more}}


CONFIGS: dict[str, Callable[[], Any]] = {
    "llama": lambda: tf.LlamaConfig(**TEXT),
    "granite": lambda: tf.GraniteConfig(**TEXT, logits_scaling=2.0, attention_multiplier=0.2),
    "smolvlm": lambda: tf.SmolVLMConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VIT,
        image_token_id=IMAGE,
        scale_factor=2,
        pad_token_id=0,
    ),
    "internvl": lambda: tf.InternVLConfig(
        text_config=TEXT | {"model_type": "qwen2"}, vision_config=VIT, image_token_id=IMAGE, image_seq_length=4
    ),
    "llava_onevision": lambda: tf.LlavaOnevisionConfig(
        text_config=TEXT | {"model_type": "qwen2"},
        vision_config=VIT | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_index=IMAGE,
        video_token_index=VIDEO,
    ),
    "glm4v": lambda: tf.Glm4vConfig(
        text_config=TEXT | _rope([2, 1, 1], partial_rotary_factor=0.5),
        vision_config=_GRID_VIT | {"image_size": 16},
        **{"image_token_id": IMAGE, "video_token_id": VIDEO, "image_start_token_id": START, "image_end_token_id": END},
        **{"video_start_token_id": VIDEO_START, "video_end_token_id": VIDEO_END},
    ),
    "qwen2_vl": lambda: tf.Qwen2VLConfig(
        text_config=TEXT | _rope([2, 3, 3]),
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "mlp_ratio": 1, "num_heads": 2, "patch_size": 4},
        **{
            "image_token_id": IMAGE,
            "video_token_id": VIDEO,
            "vision_start_token_id": START,
            "vision_end_token_id": END,
        },
    ),
}


def generic_model(config: Any, seed: int = 0, **options: Any) -> Any:
    """From a name in `CONFIGS`, or a config. No weight is left at zero, so that each has a say in the result."""
    config = CONFIGS[config]() if isinstance(config, str) else config
    kind = tf.AutoModelForImageTextToText if hasattr(config, "vision_config") else tf.AutoModelForCausalLM
    torch.manual_seed(seed)
    return without_zeros(kind.from_config(config, **options))


def without_zeros(model: Any) -> Any:
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():
            parameter.data.normal_(0, 0.1)
    return model


def generic_prompt(name: str, seed: int = 0, frames: int = 2, words: int = 6) -> Prompt:
    """A video and a question, as the model's processor would lay them out. A text model gets more words instead."""
    generator = torch.Generator().manual_seed(seed)
    span: list[int] = []

    def pixels(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    media: Prompt = {}
    if not frames or name in ("llama", "granite"):
        words += 6 * frames
    elif name == "smolvlm":
        span, media = [START, *[IMAGE] * 4, END] * frames, {"pixel_values": pixels(1, frames, 3, 16, 16)}
    elif name == "internvl":
        span, media = [START, *[IMAGE] * 4, END] * frames, {"pixel_values": pixels(frames, 3, 16, 16)}
    elif name == "llava_onevision":
        span, media = [VIDEO] * (4 * frames + 1), {"pixel_values_videos": pixels(1, frames, 3, 16, 16)}
    else:
        media = {"pixel_values_videos": pixels(32 * frames, 96), "video_grid_thw": torch.tensor([[frames, 4, 8]])}
        if name == "glm4v":
            span = [VIDEO_START, *[START, *[IMAGE] * 8, END, 9] * frames, VIDEO_END]
        else:
            span = [START, *[VIDEO] * 8 * frames, END]
    ids = torch.tensor([[5, 6, *span, *torch.randint(3, 90, (words,), generator=generator).tolist()]])
    if "video_grid_thw" in media:
        media["mm_token_type_ids"] = 2 * torch.isin(ids, torch.tensor([IMAGE, VIDEO])).long()
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **media}

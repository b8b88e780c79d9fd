"""Qwen3-VL, dense and MoE: a tower with DeepStack, and M-RoPE."""

from typing import Any

from vlkernels.models.family import Family
from vlkernels.packing.architecture import FULL_ATTENTION, Architecture
from vlkernels.packing.clips import geometry_of
from vlkernels.packing.placeholders import Vocabulary


def architecture(config: Any) -> Architecture:
    text, vision = config.text_config, config.vision_config
    marks = config.image_token_id, config.video_token_id, config.vision_start_token_id, config.vision_end_token_id
    return Architecture(
        Vocabulary(text.vocab_size, *marks),
        text.num_attention_heads,
        text.num_key_value_heads,
        layers=(FULL_ATTENTION,) * text.num_hidden_layers,
        position_axes=3,
        experts_per_token=getattr(text, "num_experts_per_tok", 0),
        geometry=geometry_of(vision),
        tower_width=vision.hidden_size,
    )


FAMILY = Family(
    {"qwen3_vl": "Qwen3VLForConditionalGeneration", "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration"},
    architecture,
    routers=("Qwen3VLMoeTextTopKRouter",),
    decoder="language_model",
    tower="visual",
)

"""Qwen3 and Qwen3-MoE: text only."""

from typing import Any

from vlkernels.models.family import Family
from vlkernels.packing.architecture import FULL_ATTENTION, Architecture
from vlkernels.packing.placeholders import Vocabulary


def architecture(config: Any) -> Architecture:
    every_layer = FULL_ATTENTION if config.sliding_window is None else "sliding_attention"
    return Architecture(
        Vocabulary(config.vocab_size),
        config.num_attention_heads,
        config.num_key_value_heads,
        layers=tuple(getattr(config, "layer_types", None) or [every_layer] * config.num_hidden_layers),
        experts_per_token=getattr(config, "num_experts_per_tok", 0),
    )


FAMILY = Family(
    {"qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}, architecture, routers=("Qwen3MoeTopKRouter",)
)

"""Qwen3 and Qwen3-MoE: text only."""

from typing import TYPE_CHECKING

from vlkernels.models.family import Family, MegatronSpec
from vlkernels.models.qwen3.published import PUBLISHED
from vlkernels.packing.architecture import FULL_ATTENTION, Architecture, Vocabulary

if TYPE_CHECKING:
    from transformers import Qwen3Config


def architecture(config: "Qwen3Config") -> Architecture:
    every_layer = FULL_ATTENTION if config.sliding_window is None else "sliding_attention"
    return Architecture(
        Vocabulary(config.vocab_size),
        config.num_attention_heads,
        config.num_key_value_heads,
        layers=tuple(getattr(config, "layer_types", None) or [every_layer] * config.num_hidden_layers),
        experts_per_token=getattr(config, "num_experts_per_tok", 0),
    )


FAMILY = Family(
    "Qwen3",
    {"qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"},
    architecture,
    PUBLISHED,
    routers=("Qwen3MoeTopKRouter",),
    megatron=MegatronSpec(),
)

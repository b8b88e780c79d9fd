"""Qwen2.5, and Qwen2 before it: text only. Attention has biases, and no norm of its queries and keys."""

from typing import TYPE_CHECKING

from vlkernels.models.family import Family, MegatronSpec
from vlkernels.models.qwen2.published import PUBLISHED
from vlkernels.packing.architecture import FULL_ATTENTION, Architecture, Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, Qwen2Config


def architecture(config: "Qwen2Config") -> Architecture:
    return Architecture(
        Vocabulary(config.vocab_size),
        config.num_attention_heads,
        config.num_key_value_heads,
        layers=tuple(config.layer_types[: config.num_hidden_layers]),
        has_qk_norm=False,
    )


def has_length_limit(config: "PreTrainedConfig") -> bool:
    """Tell whether attention or the rotary embedding changes past some length, up to which a pack is still exact."""
    text = getattr(config, "text_config", config)
    rope = text.rope_parameters["rope_type"]
    return "dynamic" in rope or rope == "longrope" or any(kind != FULL_ATTENTION for kind in text.layer_types)


FAMILY = Family(
    "Qwen2.5",
    {"qwen2": "Qwen2ForCausalLM"},
    architecture,
    PUBLISHED,
    routers=(),
    needs_generic_path=has_length_limit,
    is_generic_if_modified=True,
    megatron=MegatronSpec(),
)

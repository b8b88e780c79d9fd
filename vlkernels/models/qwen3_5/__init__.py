"""Qwen3.5, dense and MoE, with its tower or as a text model: gated delta nets between the attention layers."""

from dataclasses import replace
from typing import Any

from vlkernels.models import qwen3_vl
from vlkernels.models.family import Family
from vlkernels.packing.architecture import Architecture, DeltaNet
from vlkernels.packing.placeholders import Vocabulary


def text_architecture(text: Any) -> Architecture:
    if text.hidden_act not in ("silu", "swish"):
        raise ValueError(f"hidden_act is {text.hidden_act!r}, but a pack's recurrent layers run only with 'silu'")
    return Architecture(
        Vocabulary(text.vocab_size),
        text.num_attention_heads,
        text.num_key_value_heads,
        layers=tuple(text.layer_types[: text.num_hidden_layers]),
        position_axes=3,
        experts_per_token=getattr(text, "num_experts_per_tok", 0),
        delta_net=DeltaNet(
            text.linear_num_key_heads,
            text.linear_num_value_heads,
            text.linear_key_head_dim,
            text.linear_value_head_dim,
            text.linear_conv_kernel_dim,
        ),
    )


def architecture(config: Any) -> Architecture:
    text = text_architecture(config.text_config)
    return replace(qwen3_vl.architecture(config), layers=text.layers, delta_net=text.delta_net)


_ROUTERS = ("Qwen3_5MoeTopKRouter",)
FAMILY = Family(
    {"qwen3_5": "Qwen3_5ForConditionalGeneration", "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"},
    architecture,
    _ROUTERS,
    decoder="language_model",
    tower="visual",
)
TEXT_FAMILY = Family(
    {"qwen3_5_text": "Qwen3_5ForCausalLM", "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"}, text_architecture, _ROUTERS
)

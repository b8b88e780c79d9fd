"""Qwen3.5, dense and MoE, with Qwen3-VL's tower or as a text model: gated delta nets between the attention layers."""

from dataclasses import replace
from typing import TYPE_CHECKING

from vlkernels.models import qwen3_vl
from vlkernels.models.family import Family, MegatronSpec, TowerSpec
from vlkernels.models.qwen3_5.published import PUBLISHED
from vlkernels.packing.architecture import Architecture, DeltaNet, Vocabulary

if TYPE_CHECKING:
    from transformers import Qwen3_5Config, Qwen3_5TextConfig


def text_architecture(text: "Qwen3_5TextConfig") -> Architecture:
    if text.hidden_act not in ("silu", "swish"):
        raise ValueError(f"hidden_act is {text.hidden_act!r}, but a pack's recurrent layers run only with 'silu'")
    return Architecture(
        Vocabulary(text.vocab_size),
        text.num_attention_heads,
        text.num_key_value_heads,
        layers=tuple(text.layer_types[: text.num_hidden_layers]),
        position_axes=3,
        experts_per_token=getattr(text, "num_experts_per_tok", 0),
        has_output_gate=True,
        delta_net=DeltaNet(
            text.linear_num_key_heads,
            text.linear_num_value_heads,
            text.linear_key_head_dim,
            text.linear_value_head_dim,
            text.linear_conv_kernel_dim,
        ),
    )


def architecture(config: "Qwen3_5Config") -> Architecture:
    text, vision = text_architecture(config.text_config), qwen3_vl.architecture(config)
    return replace(text, vocabulary=vision.vocabulary, geometry=vision.geometry, tower_width=vision.tower_width)


TEXT_FAMILY = Family(
    "Qwen3.5",
    {"qwen3_5_text": "Qwen3_5ForCausalLM", "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"},
    text_architecture,
    PUBLISHED,
    routers=("Qwen3_5MoeTopKRouter",),
    zero_centered_norms=("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"),
    has_recurrent_layers=True,
    megatron=MegatronSpec(),
)
FAMILY = replace(
    TEXT_FAMILY,
    classes={"qwen3_5": "Qwen3_5ForConditionalGeneration", "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"},
    architecture=architecture,
    loss_options_since=(5, 17),
    decoder="language_model",
    tower=TowerSpec(
        "visual", ("Qwen3_5VisionModel", "Qwen3_5MoeVisionModel"), qwen3_vl.TOWER_CODE, has_deepstack=False
    ),
    megatron=MegatronSpec(
        bridge_providers=tuple(
            f"megatron.bridge.models.qwen_vl.qwen35_vl_provider.Qwen35VL{kind}ModelProvider" for kind in ("", "MoE")
        ),
    ),
)

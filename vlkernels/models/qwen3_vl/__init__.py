"""Qwen3-VL, dense and MoE: a tower with DeepStack, and M-RoPE."""

from typing import TYPE_CHECKING

from vlkernels.models.family import Family, MegatronSpec, TowerSpec
from vlkernels.models.qwen3_vl.published import PUBLISHED
from vlkernels.packing.architecture import FULL_ATTENTION, Architecture, Vocabulary, geometry_of

if TYPE_CHECKING:
    from transformers import Qwen3VLConfig

TOWER_CODE = f"{__name__}.tower"
_BRIDGE = "megatron.bridge.models.qwen_vl"


def architecture(config: "Qwen3VLConfig") -> Architecture:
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
        deepstack_levels=len(getattr(vision, "deepstack_visual_indexes", ())),
    )


FAMILY = Family(
    "Qwen3-VL",
    {"qwen3_vl": "Qwen3VLForConditionalGeneration", "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration"},
    architecture,
    PUBLISHED,
    routers=("Qwen3VLMoeTextTopKRouter",),
    loss_options_since=(5, 17),
    decoder="language_model",
    tower=TowerSpec("visual", ("Qwen3VLVisionModel", "Qwen3VLMoeVisionModel"), TOWER_CODE, has_deepstack=True),
    processing=f"{__name__}.processing",
    megatron=MegatronSpec(
        bridge_providers=(
            f"{_BRIDGE}.qwen3_vl_provider.Qwen3VLModelProvider",
            f"{_BRIDGE}.qwen3_vl_provider.Qwen3VLMoEModelProvider",
        ),
        bridge_hooks=(f"{_BRIDGE}.modelling_qwen3_vl.vision_model.Qwen3VLVisionModel.forward",),
        mcore_bridge_hooks=("mcore_bridge.model.mm_gpts.qwen3_vl.Qwen3VLTransformerBlock._deepstack_process",),
    ),
)

"""Qwen2.5-VL: Qwen2.5's decoder, a tower that attends in windows, and M-RoPE whose first axis is time."""

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from vlkernels.models import qwen2
from vlkernels.models.family import Family, MegatronSpec, TowerSpec
from vlkernels.models.qwen2_5_vl.published import PUBLISHED
from vlkernels.packing.architecture import Architecture, Vocabulary, geometry_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, Qwen2_5_VLConfig


def with_vision(decoder: Architecture, vision: "PreTrainedConfig") -> Architecture:
    """Add the tower and the time axis to a decoder whose vocabulary has the marks."""
    time_axis = import_module(f"{__name__}.time_axis")  # by name, like the tower: it imports torch, and the planner not
    return replace(
        decoder,
        vocabulary=replace(decoder.vocabulary, has_whole_videos=True),
        position_axes=3,
        time_axis=time_axis.StockTimeAxis(vision.tokens_per_second),
        geometry=geometry_of(vision),
        tower_width=vision.hidden_size,
    )


def architecture(config: "Qwen2_5_VLConfig") -> Architecture:
    text = config.text_config
    marks = config.image_token_id, config.video_token_id, config.vision_start_token_id, config.vision_end_token_id
    decoder = replace(qwen2.architecture(text), vocabulary=Vocabulary(text.vocab_size, *marks))
    return with_vision(decoder, config.vision_config)


FAMILY = Family(
    "Qwen2.5-VL",
    {"qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration"},
    architecture,
    PUBLISHED,
    routers=(),
    needs_generic_path=qwen2.has_length_limit,
    is_generic_if_modified=True,
    needs_token_types=True,
    decoder="language_model",
    tower=TowerSpec("visual", ("Qwen2_5_VisionTransformerPretrainedModel",), f"{__name__}.tower", has_deepstack=False),
    processing=f"{__name__}.processing",
    megatron=MegatronSpec(
        bridge_providers=("megatron.bridge.models.qwen_vl.qwen25_vl_provider.Qwen25VLModelProvider",),
        bridge_whole_tower="visual",
        with_vision=with_vision,
    ),
)

"""Qwen2.5-VL: Qwen2.5's decoder, a tower that attends in windows, and M-RoPE whose first axis is time."""

from dataclasses import replace
from typing import TYPE_CHECKING

from vlkernels.models import qwen2
from vlkernels.models.family import Family, TowerSpec
from vlkernels.models.qwen2_5_vl.published import PUBLISHED
from vlkernels.packing.architecture import Architecture, Vocabulary, geometry_of

if TYPE_CHECKING:
    from transformers import Qwen2_5_VLConfig


def architecture(config: "Qwen2_5_VLConfig") -> Architecture:
    from vlkernels.models.qwen2_5_vl.time_axis import StockTimeAxis  # which imports torch

    text, vision = config.text_config, config.vision_config
    marks = config.image_token_id, config.video_token_id, config.vision_start_token_id, config.vision_end_token_id
    return replace(
        qwen2.architecture(text),
        vocabulary=Vocabulary(text.vocab_size, *marks, has_whole_videos=True),
        position_axes=3,
        time_axis=StockTimeAxis(vision.tokens_per_second),
        geometry=geometry_of(vision),
        tower_width=vision.hidden_size,
    )


FAMILY = Family(
    "Qwen2.5-VL",
    {"qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration"},
    architecture,
    PUBLISHED,
    routers=(),
    needs_generic_path=qwen2.has_sliding_layers,
    decoder="language_model",
    tower=TowerSpec("visual", ("Qwen2_5_VisionTransformerPretrainedModel",), f"{__name__}.tower", has_deepstack=False),
    processing=f"{__name__}.processing",
)

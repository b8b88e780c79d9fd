"""A small Qwen2.5-VL with random weights, and the real processor over a byte vocabulary. Nothing is downloaded."""

import transformers

from vlkernels.models.patch_grids import uncapped_frames
from vlkernels.models.small import CHAT_TEMPLATE, byte_tokenizer, mark_ids, random_model


def small_processor() -> transformers.ProcessorMixin:
    size = {"shortest_edge": 3136, "longest_edge": 12_845_056}  # as published
    videos = transformers.Qwen2VLVideoProcessor
    return transformers.Qwen2_5_VLProcessor(
        tokenizer=byte_tokenizer(),
        image_processor=transformers.Qwen2VLImageProcessor(size=dict(size)),
        video_processor=videos(size=dict(size), **uncapped_frames(videos)),
        chat_template=CHAT_TEMPLATE,
    )


def small_model(
    processor: transformers.ProcessorMixin, width: int = 128, seed: int = 0, **text_options: object
) -> transformers.PreTrainedModel:
    """Build a model of four decoder layers of this width and four tower blocks of half of it.

    Every other block attends in windows, which are 2 x 2 tokens, so that small frames have several.
    """
    spread = width**-0.5  # keeps activations near 1, so that a wrong mask or position moves the result
    sections = [width // 32, width // 32, width // 16]  # they add up to half a head
    text = {
        "vocab_size": len(processor.tokenizer),
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": spread,
        "bos_token_id": None,
        "eos_token_id": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections},
    }
    vision = {
        "depth": 4,
        "hidden_size": width // 2,
        "intermediate_size": 3 * width // 2,
        "num_heads": 2,
        "out_hidden_size": width,
        "initializer_range": spread,
        "window_size": 56,
        "fullatt_block_indexes": [1, 3],
        "tokens_per_second": 2,
    }
    config = transformers.Qwen2_5_VLConfig(text_config=text | text_options, vision_config=vision, **mark_ids(processor))
    return random_model(config, seed)

"""Small models with random weights, and the real processor over a byte vocabulary. Nothing is downloaded."""

from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from vlkernels.models.patch_grids import uncapped_frames

_MARKS = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' ~ message.role ~ '\n' }}"
    "{% for part in ([{'type': 'text', 'text': message.content}] if message.content is string else message.content) %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
)
# The published preprocessing.
_PATCHES = {
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def byte_tokenizer() -> transformers.PreTrainedTokenizerBase:
    """Build a tokenizer with a token for each byte and one for " seconds", so that timestamps keep their length."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([" seconds"])
    tokenizer.add_special_tokens([f"<|{mark}|>" for mark in _MARKS])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<|endoftext|>", eos_token="<|im_end|>"
    )


def small_processor() -> transformers.ProcessorMixin:
    """Build Qwen3-VL's processor, which is Qwen3.5's too."""
    videos = transformers.Qwen3VLVideoProcessor
    return transformers.Qwen3VLProcessor(
        tokenizer=byte_tokenizer(),
        image_processor=transformers.Qwen2VLImageProcessor(
            size={"shortest_edge": 4096, "longest_edge": 16_777_216}, **_PATCHES
        ),
        video_processor=videos(
            size={"shortest_edge": 4096, "longest_edge": 25_165_824}, **uncapped_frames(videos), **_PATCHES
        ),
        chat_template=CHAT_TEMPLATE,
    )


def small_model(
    processor: transformers.ProcessorMixin,
    width: int = 128,
    experts: int = 0,
    seed: int = 0,
    recurrent: bool = False,
    **text_options: object,
) -> transformers.PreTrainedModel:
    """Build a model of four decoder layers of this width and four tower blocks of half of it; a MoE with `experts`.

    It is a Qwen3-VL or, if `recurrent`, a Qwen3.5, whose first three layers are gated delta nets.
    """
    spread = width**-0.5  # keeps activations near 1, so that a wrong mask or position moves the result
    half_head = width // (16 if recurrent else 8)  # of the channels that turn
    text: dict[str, Any] = {
        "vocab_size": len(processor.tokenizer),
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": width // 4,
        "initializer_range": spread,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 5e6,
            "mrope_section": [half_head // 2, half_head // 4, half_head // 4],
            "mrope_interleaved": True,
        },
    }
    if experts:
        text |= {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    vision: dict[str, Any] = {
        "depth": 4,
        "hidden_size": width // 2,
        "intermediate_size": 2 * width,
        "num_heads": 2,
        "out_hidden_size": width,
        "initializer_range": spread,
    }
    if recurrent:
        text["rope_parameters"]["partial_rotary_factor"] = 0.5
        text |= {"linear_num_key_heads": 2, "linear_key_head_dim": width // 4}
        text |= {"linear_num_value_heads": 4, "linear_value_head_dim": width // 4}
        if experts:
            text["shared_expert_intermediate_size"] = text.pop("intermediate_size")
    else:
        vision["deepstack_visual_indexes"] = [0, 1, 2]
    config_class = getattr(transformers, f"{'Qwen3_5' if recurrent else 'Qwen3VL'}{'Moe' if experts else ''}Config")
    config = config_class(text_config=text | text_options, vision_config=vision, **mark_ids(processor))
    return random_model(config, seed)


def mark_ids(processor: transformers.ProcessorMixin) -> dict[str, int]:
    """Return a config's fields for the tokens that mark images and videos."""
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    id_of = processor.tokenizer.convert_tokens_to_ids
    return {f"{name}_token_id": id_of(f"<|{mark}|>") for name, mark in marks.items()}


def random_model(config: transformers.PreTrainedConfig, seed: int) -> transformers.PreTrainedModel:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # as initialised, most heads forget within a few tokens, which hides faults
                weight.data.uniform_(-6, -2)
    return model

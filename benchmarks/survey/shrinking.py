"""A small config from any architecture's default one, and a prompt with an image for it, by the usual names."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers as tf

WIDTH, VOCABULARY, IMAGE, LAYERS = 64, 256, 200, 4
_SIZES = {
    WIDTH: "hidden_size d_model n_embd embed_dim dim hidden_dim out_hidden_size text_hidden_size word_embed_proj_dim "
    "embedding_size projection_dim output_dim input_embedding_size output_embedding_size lru_width",
    96: "intermediate_size ffn_dim n_inner d_ff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp "
    "dense_intermediate_size projector_hidden_size mlp_dim",
    32: "mamba_d_head moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size",
    16: "head_dim kv_channels v_head_dim qk_head_dim global_head_dim kv_lora_rank q_lora_rank image_size "
    "hidden_size_per_layer_input index_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads num_heads n_head n_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts patch_size zero_expert_num mamba_n_heads "
    "mm_tokens_per_image",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers", "depth")
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()} | dict.fromkeys(_DEPTHS, LAYERS)
# Lengths past which a model may behave otherwise. They are set so low that the survey's sequences pass them.
_THRESHOLD = re.compile("window|chunk_size$|floor_scale|original_max_position|index_topk|capacity")


def small_config(model_type: str, low_thresholds: bool, full_depth: bool) -> Any:
    """`full_depth` is for a config that names its layers by number."""
    default = tf.AutoConfig.for_model(model_type)
    fields = _shrunk(default.to_dict(), low_thresholds, full_depth)
    if "is_decoder" in fields:  # an encoder that may also serve as a language model
        fields["is_decoder"] = True
    return type(default).from_dict(fields)


def _shrunk(fields: dict[str, Any], low: bool, full_depth: bool) -> dict[str, Any]:
    layers = next((fields[name] for name in _DEPTHS if isinstance(fields.get(name), int)), None)
    small = dict(fields)
    for name, value in fields.items():
        is_number = type(value) is int
        if full_depth and (name in _DEPTHS or (isinstance(value, list) and len(value) == layers)):
            continue
        if name == "per_layer_config":
            small[name] = None
        elif name == "head_dim" and "qk_rope_head_dim" in fields:
            small[name] = _SIZE_OF["qk_rope_head_dim"]
        elif isinstance(value, dict) and name not in ("id2label", "label2id"):
            small[name] = _shrunk(value, low and "vision" not in str(name), full_depth)
        elif name in _SIZE_OF and (is_number or (value is None and re.search("expert|^head_dim", name))):
            small[name] = _SIZE_OF[name] if value != 0 else 0
        elif name == "num_key_value_heads":
            small[name] = 4 if value in (None, fields.get("num_attention_heads")) or "kv_lora_rank" in fields else 2
        elif is_number and re.search("token_(id|index)$", str(name)):
            small[name] = IMAGE if re.fullmatch("image_token_(id|index)", name) else IMAGE + 1 + sum(name.encode()) % 53
        elif name in ("image_size", "patch_size") and isinstance(value, list | tuple):
            small[name] = [_SIZE_OF[name]] * 2
        elif name == "image_grid_pinpoints":
            small[name] = [[_SIZE_OF["image_size"]] * 2]
        elif name == "eos_token_id" and value:
            small[name] = 2
        elif "drop" in str(name) and isinstance(value, float):
            small[name] = 0.0
        elif name == "initializer_range":
            small[name] = 0.1
        elif is_number and low and _THRESHOLD.search(str(name)):
            small[name] = 16
        elif isinstance(value, list) and layers and len(value) == layers:
            small[name] = value[: LAYERS - 1] + value[-1:]  # the last is often of another kind
    return _with_rotary_sections(small)


def _with_rotary_sections(fields: dict[str, Any]) -> dict[str, Any]:
    """M-RoPE's sections add up to half of the rotated size. Only a vision-language model's decoder reads them."""
    rope = fields.get("rope_parameters")
    if isinstance(rope, dict) and "rope_type" in rope and str(fields.get("model_type")).endswith("text"):
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return fields


@torch.no_grad()
def image_prompt(model: Any, words: torch.Tensor) -> dict[str, Any] | None:
    """The first of the usual layouts of pixels that the stock model takes, with as many placeholders as it wants."""
    for media in _layouts(model.config):
        for count in (1, 4, 16, 17, 2, 3, 5, 6, 8, 9, 20, 32, 36, 64, 256):
            ids = torch.cat([words[:3], torch.full((count,), IMAGE), words[3:]])[None]
            prompt = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **media}
            if "image_grid_thw" in media:
                prompt["mm_token_type_ids"] = (ids == IMAGE).long()
            elif hasattr(model.config, "mm_tokens_per_image"):
                prompt["token_type_ids"] = (ids == IMAGE).long()
            with suppress(Exception):
                logits = model(**prompt, use_cache=False).logits
                if not torch.equal(logits, model(input_ids=ids, use_cache=False).logits):  # or it ignores the pixels
                    return prompt
    return None


def _layouts(config: Any) -> Iterator[dict[str, torch.Tensor]]:
    vision, sizes = getattr(config, "vision_config", None), torch.tensor([[16, 16]])
    if hasattr(vision, "spatial_merge_size"):
        row = 3 * 4 * 4 * getattr(vision, "temporal_patch_size", 1)
        yield {"pixel_values": torch.randn(32, row), "image_grid_thw": torch.tensor([[1, 4, 8]])}
    if hasattr(config, "image_grid_pinpoints"):  # the whole image, and then its one tile
        yield {"pixel_values": torch.randn(1, 2, 3, 16, 16), "image_sizes": sizes}
    yield {"pixel_values": torch.randn(1, 3, 16, 16)}
    yield {"pixel_values": torch.randn(1, 3, 16, 16), "image_sizes": sizes}
    yield {"pixel_values": torch.randn(1, 1, 3, 16, 16)}

"""Qwen3's published sizes and names, and the decoder's config, which the later families extend."""

import re
from dataclasses import replace
from functools import partial

from vlkernels.models.config_json import ConfigSection
from vlkernels.models.sizes import ModelSizes, Published

_HEAD_SIZE, _CONTEXT = 128, 262_144
_NAME = re.compile(r"(?:qwen/)?(?P<size>.+?)(?:-(?P<variant>instruct|thinking|base)(?P<date>-\d{4})?)?")

# It takes the layers, width, heads, key-value heads and MLP width.
decoder = partial(ModelSizes, "", head_size=_HEAD_SIZE, vocabulary=151_936, context=_CONTEXT)
DECODERS = {
    "8B": decoder(36, 4096, 32, 8, 12_288),
    "32B": decoder(64, 5120, 64, 8, 25_600),
    "30B-A3B": decoder(48, 2048, 32, 4, 768, experts=128, experts_per_token=8),
}
_MODELS = {f"Qwen3-{size}": replace(one, name=f"Qwen/Qwen3-{size}", context=40_960) for size, one in DECODERS.items()}


def find_among(models: dict[str, ModelSizes], name: str, implied_prefix: str = "") -> ModelSizes | None:
    """Match a name however it is spelled. A variant, such as Thinking, has the same sizes under its own hub name."""
    parts = _NAME.fullmatch(re.sub(r"[_ ]", "-", name.strip().lower()))
    for known, model in models.items():
        if parts and known.replace("-", "").lower() in (size := parts["size"].replace("-", ""), implied_prefix + size):
            variant = f"{(parts['variant'] or '').title()}{parts['date'] or ''}"
            return replace(model, name=f"Qwen/{known}-{variant}") if variant else model
    return None


def read_decoder(config: ConfigSection, text: ConfigSection) -> ModelSizes:
    """Read the decoder's sizes from `text`, which is `config` itself in a model without a tower."""
    is_moe = "moe" in str(config.get("model_type"))
    fields = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads")
    model = decoder(
        *map(text.size, (*fields, "moe_intermediate_size" if is_moe else "intermediate_size")),
        head_size=text.size("head_dim", _HEAD_SIZE),
        vocabulary=text.size("vocab_size"),
        context=text.size("max_position_embeddings", _CONTEXT),
        tied=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
    )
    if model.heads % model.kv_heads:
        raise text.wrong("num_key_value_heads", f"a divisor of num_attention_heads, {model.heads}")
    if not is_moe:
        return model
    experts = text.size("num_local_experts" if text.get("num_local_experts") else "num_experts")  # renamed on saving
    if (per_token := text.size("num_experts_per_tok")) > experts:
        raise text.wrong("num_experts_per_tok", f"at most the {experts} experts")
    if text.get("mlp_only_layers"):
        raise text.wrong("mlp_only_layers", "empty: the planner takes every layer for sparse")
    if text.size("decoder_sparse_step", 1) != 1:
        raise text.wrong("decoder_sparse_step", "1: the planner takes every layer for sparse")
    return replace(model, experts=experts, experts_per_token=per_token)


PUBLISHED = Published(_MODELS, partial(find_among, _MODELS), lambda config: read_decoder(config, config))

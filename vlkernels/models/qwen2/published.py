"""Qwen2.5's published sizes, and its decoder's config."""

from dataclasses import replace
from functools import partial

from vlkernels.models.config_json import ConfigSection
from vlkernels.models.qwen3 import published as qwen3
from vlkernels.models.sizes import ModelSizes, Published

_small = partial(qwen3.decoder, context=32_768, tied=True)
_large = partial(qwen3.decoder, context=32_768, vocabulary=152_064)
DECODERS = {
    "0.5B": _small(24, 896, 14, 2, 4864, head_size=64),
    "1.5B": _small(28, 1536, 12, 2, 8960),
    "3B": _small(36, 2048, 16, 2, 11_008),
    "7B": _large(28, 3584, 28, 4, 18_944),
    "14B": _large(48, 5120, 40, 8, 13_824),
    "32B": _large(64, 5120, 40, 8, 27_648),
    "72B": _large(80, 8192, 64, 8, 29_568),
}
_MODELS = {f"Qwen2.5-{size}": replace(one, name=f"Qwen/Qwen2.5-{size}-Instruct") for size, one in DECODERS.items()}


def find_among(models: dict[str, ModelSizes], name: str) -> ModelSizes | None:
    return qwen3.find_among(models, name.replace("2_5", "2.5"))


def _find(name: str) -> ModelSizes | None:
    """A base model's hub name has no suffix, so a whole hub name is taken as it is."""
    model = find_among(_MODELS, name)
    if model is None:
        return None
    is_base = name.lower().endswith("base") or ("/" in name and not name.lower().endswith("instruct"))
    return replace(model, name=model.name.rpartition("-")[0]) if is_base else model


def read_decoder(config: ConfigSection, text: ConfigSection) -> ModelSizes:
    """Read the decoder's sizes. The heads divide the width among them."""
    model = qwen3.read_decoder(config, text)
    if text.get("use_sliding_window") and text.size("max_window_layers", model.layers) < model.layers:
        raise text.wrong("use_sliding_window", "false: the planner takes every layer's attention for full")
    return replace(model, head_size=text.size("head_dim", model.width // model.heads))


PUBLISHED = Published(_MODELS, _find, lambda config: read_decoder(config, config))

"""Any other Transformers model, as far as its config describes it. The model itself is checked on first use."""

from typing import TYPE_CHECKING

from vlkernels.packing.architecture import FULL_ATTENTION, Architecture, Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def architecture(config: "PreTrainedConfig") -> Architecture:
    """Read the sizes by the names that Transformers' configs have in common."""
    text = config.get_text_config(decoder=True)
    try:
        size, heads, layers = text.vocab_size, text.num_attention_heads, text.num_hidden_layers
    except AttributeError as error:
        raise TypeError(
            f"vlkernels needs a decoder with attention; the config of {config.model_type} has no {error.name}, so "
            "train it without vlkernels"
        ) from None
    image, video = (_token(config, kind) for kind in ("image", "video"))
    return Architecture(
        Vocabulary(size, image, video),
        heads,
        getattr(text, "num_key_value_heads", None) or heads,
        layers=(FULL_ATTENTION,) * layers,
        experts_per_token=_whole(getattr(text, "num_experts_per_tok", None), 0),
        is_generic=True,
    )


def _token(config: "PreTrainedConfig", kind: str) -> int:
    """Return the id that stands for one feature of an image or a video, or -1 if the model has none."""
    return _whole(getattr(config, f"{kind}_token_id", getattr(config, f"{kind}_token_index", None)), -1)


def _whole(value: object, default: int) -> int:
    return value if isinstance(value, int) else default

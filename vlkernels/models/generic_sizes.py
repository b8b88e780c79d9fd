"""What a `config.json` says of any model's sizes, by the names that most of Transformers' architectures use."""

from dataclasses import replace

from vlkernels.models.config_json import ConfigSection
from vlkernels.models.sizes import ModelSizes, Quantization

_DECODER_SECTIONS = ("text_config", "llm_config", "language_config")
_DECODER_FIELDS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size")
_EXPERT_FIELDS = ("num_local_experts", "num_experts", "n_routed_experts")
_ATTENTION_LAYERS = ("full_attention", "sliding_attention")
_ANY_CONTEXT = 2**20
_SCALE_BITS = 32  # a scale and a zero point, for each group of weights
_BITS = {"fp8": 8.0, "fbgemm_fp8": 8.0, "mxfp4": 4.25}


def read_generic(config: ConfigSection) -> ModelSizes:
    """Read a decoder of attention layers and gated MLPs, or say which of its sizes cannot be known."""
    text = next((config.section(name) for name in _DECODER_SECTIONS if config.get(name)), config)
    if missing := [field for field in _DECODER_FIELDS if text.get(field) is None]:
        raise text.wrong(
            missing[0],
            "there for the planner, which knows neither this architecture's defaults nor its own names; copy the "
            f"config, and add {', '.join(missing)}",
        )
    if text.get("kv_lora_rank"):
        raise text.wrong("kv_lora_rank", "absent: the planner cannot size latent attention")
    kinds = text.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind not in _ATTENTION_LAYERS for kind in kinds):
        raise text.wrong("layer_types", f"only {' and '.join(_ATTENTION_LAYERS)}: the planner cannot size other layers")
    layers, width, heads, mlp_width, vocabulary = map(text.size, _DECODER_FIELDS)
    if heads % (kv_heads := text.size("num_key_value_heads", heads)):
        raise text.wrong("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    model = ModelSizes(
        "",
        *(layers, width, heads, kv_heads, mlp_width),
        head_size=text.size("head_dim", max(1, width // heads)),
        vocabulary=vocabulary,
        context=text.size("max_position_embeddings", _ANY_CONTEXT),
        tied=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
        runs_on_megatron=False,
        is_generic=True,
        has_unknown_tower=bool(config.get("vision_config")),
    )
    return _with_experts(model, text)


def _with_experts(model: ModelSizes, text: ConfigSection) -> ModelSizes:
    """Every layer is taken for sparse."""
    if (field := next(filter(text.get, _EXPERT_FIELDS), None)) is None:
        return model
    experts, width = text.size(field), text.size("moe_intermediate_size", model.mlp_width)
    if (per_token := text.size("num_experts_per_tok")) > experts:
        raise text.wrong("num_experts_per_tok", f"at most the {experts} experts")
    shared = width * text.size("n_shared_experts") if text.get("n_shared_experts") else 0
    if text.get("shared_expert_intermediate_size"):
        shared = text.size("shared_expert_intermediate_size")
    return replace(model, mlp_width=width, experts=experts, experts_per_token=per_token, shared_width=shared)


def read_quantization(config: ConfigSection) -> Quantization | None:
    if not config.get("quantization_config"):
        return None
    section = config.section("quantization_config")
    method = str(section.get("quant_method") or "an unnamed method")
    if section.get("load_in_4bit"):  # bitsandbytes has one fp32 scale for 64 weights, or one byte
        return Quantization(method, 4.125 if section.get("bnb_4bit_use_double_quant") else 4.5)
    if section.get("load_in_8bit"):
        return Quantization(method, 8.0)
    if type(bits := section.get("bits")) is int and 0 < bits <= 16:
        group = section.get("group_size")
        return Quantization(method, bits + (_SCALE_BITS / group if type(group) is int and group > 0 else 0))
    return Quantization(method, _BITS.get(method))

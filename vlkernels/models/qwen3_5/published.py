"""Qwen3.5's published sizes, and the config of its gated delta nets."""

from dataclasses import replace
from functools import partial

from vlkernels.models.config_json import ConfigSection
from vlkernels.models.qwen3.published import decoder, find_among, read_decoder
from vlkernels.models.qwen3_vl.published import LARGE_TOWER, SMALL_TOWER, read_with_tower
from vlkernels.models.sizes import DeltaNetSizes, ModelSizes, Published

_FULL, _LINEAR, _INTERVAL = "full_attention", "linear_attention", 4
_net = partial(DeltaNetSizes, linear_modules=("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"))
_NETS = {value_heads: _net(value_heads, 16, 128, 128, 4, _INTERVAL) for value_heads in (16, 32, 48, 64)}
_SMALL, _LARGE = replace(SMALL_TOWER, deepstack=0), replace(LARGE_TOWER, deepstack=0)
_TINY = replace(_SMALL, depth=12, width=768, mlp_width=3072)
_dense = partial(decoder, head_size=256, vocabulary=248_320, tower=_LARGE)
_moe = partial(_dense, experts=256, experts_per_token=8, shared_width=1024, recurrent=_NETS[64])
_SIZES = {
    "0.8B": _dense(24, 1024, 8, 2, 3584, tower=_TINY, tied=True, recurrent=_NETS[16]),
    "2B": _dense(24, 2048, 8, 2, 6144, tower=_SMALL, tied=True, recurrent=_NETS[16]),
    "4B": _dense(32, 2560, 16, 4, 9216, tower=_SMALL, tied=True, recurrent=_NETS[32]),
    "9B": _dense(32, 4096, 16, 4, 12_288, recurrent=_NETS[32]),
    "27B": _dense(64, 5120, 24, 4, 17_408, recurrent=_NETS[48]),
    "35B-A3B": _moe(40, 2048, 16, 2, 512, shared_width=512, recurrent=_NETS[32]),
    "122B-A10B": _moe(48, 3072, 32, 2, 1024),
    "397B-A17B": _moe(60, 4096, 32, 2, 1024, experts=512, experts_per_token=10),
}
_MODELS = {f"Qwen3.5-{size}": replace(model, name=f"Qwen/Qwen3.5-{size}") for size, model in _SIZES.items()}


def _find(name: str) -> ModelSizes | None:
    """One model both answers and thinks, so Base is the only variant on the hub."""
    model = find_among(_MODELS, name.replace("3_5", "3.5"))
    if model is None or model.name.endswith("-Base"):
        return model
    return next(plain for plain in _MODELS.values() if model.name.startswith(plain.name))


def _read_config(config: ConfigSection) -> ModelSizes:
    is_text = str(config.get("model_type")).endswith("_text")
    model = read_decoder(config, config) if is_text else read_with_tower(config, has_deepstack=False)
    text = config if is_text else config.section("text_config")
    interval = text.size("full_attention_interval", _INTERVAL)
    if (kinds := text.get("layer_types")) is not None:
        interval = kinds.index(_FULL) + 1 if isinstance(kinds, list) and _FULL in kinds else model.layers + 1
        if kinds != [_LINEAR if (index + 1) % interval else _FULL for index in range(model.layers)]:
            raise text.wrong("layer_types", f"a list of {model.layers} layers, with {_FULL} at even intervals")
    fields = ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    sizes = [*(text.size(f"linear_{field}") for field in fields), interval]
    shared_width = text.size("shared_expert_intermediate_size") if model.experts else 0
    return replace(model, recurrent=_net(*sizes), shared_width=shared_width)


PUBLISHED = Published(_MODELS, _find, _read_config)

"""From what a user calls a model to its sizes: a built-in name, a `config.json`, a folder or a hub name."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlkernels.planner.sizes import BUILT_IN, Model, Recurrent, Tower

_WITH_TOWER = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_TYPES = (*_WITH_TOWER, "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text")
_FULL, _LINEAR = "full_attention", "linear_attention"
_LARGEST_FIELD = 2**24
_NAME = re.compile(r"(?:qwen/)?(?P<size>.+?)(?:-(?P<variant>instruct|thinking|base)(?P<date>-\d{4})?)?")


def find_model(name: str) -> Model:
    if (model := _built_in(name)) and not Path(name).exists():
        return model
    path = Path(name).expanduser()
    if path.is_dir():
        return read_config(path / "config.json", str(path))
    if path.exists() or path.suffix == ".json":
        return read_config(path, str(path.parent))
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return read_config(_download_config(name), name)
    raise ValueError(f"unknown model {name}; {_choices()}")


def _choices() -> str:
    return f"pass one of {', '.join(BUILT_IN)}, a hub name, or a config.json or its folder"


def _built_in(name: str) -> Model | None:
    parts = _NAME.fullmatch(re.sub(r"[_ ]", "-", name.strip().lower().replace("3_5", "3.5")))
    for known, model in BUILT_IN.items():
        if parts and known.replace("-", "").lower() in (size := parts["size"].replace("-", ""), f"qwen3vl{size}"):
            variant = f"{(parts['variant'] or '').title()}{parts['date'] or ''}"
            is_default = not variant or (model.recurrent and variant != "Base")  # one Qwen3.5 both answers and thinks
            return model if is_default else replace(model, name=f"Qwen/{known}-{variant}")
    return None


def _download_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's errors, and those of whichever HTTP client it has, share no base
        raise ValueError(
            f"{name} is no file, and the hub gave no config.json for it ({type(error).__name__}); {_choices()}"
        ) from error


class _Section:
    """A JSON object whose errors name the file and the field."""

    def __init__(self, values: Any, file: Path, name: str = "") -> None:
        self._values, self._file, self._prefix = values, file, f"{name}." if name else ""
        if not isinstance(values, dict):
            raise ValueError(f"{file}: {name or 'the top level'} must be a JSON object; restore the model's config")

    def get(self, field: str) -> Any:
        return self._values.get(field)

    def section(self, field: str) -> "_Section":
        return _Section(self.get(field), self._file, field)

    def size(self, field: str, default: int | None = None) -> int:
        value = default if self.get(field) is None else self.get(field)
        if type(value) is not int or not 0 < value <= _LARGEST_FIELD:
            raise self.wrong(field, f"a whole number from 1 to {_LARGEST_FIELD:,}")
        return value

    def wrong(self, field: str, expected: str) -> ValueError:
        found = f"is {json.dumps(self._values[field])[:60]}" if field in self._values else "is missing"
        return ValueError(f"{self._file}: {self._prefix}{field} {found}, but must be {expected}")


def read_config(file: Path, name: str) -> Model:
    try:
        config = _Section(json.loads(file.read_bytes()), file)
    except OSError as error:
        raise ValueError(f"cannot read {file} ({error.strerror}); {_choices()}") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{file} is not JSON ({error}); restore the model's config") from error
    if (kind := config.get("model_type")) not in _TYPES:
        raise config.wrong("model_type", f"one of {', '.join(_TYPES)}")

    text = config.section("text_config") if kind in _WITH_TOWER else config
    model = Model(
        name,
        text.size("num_hidden_layers"),
        text.size("hidden_size"),
        text.size("num_attention_heads"),
        text.size("num_key_value_heads"),
        text.size("moe_intermediate_size" if "moe" in kind else "intermediate_size"),
        _tower(config.section("vision_config"), "_vl" in kind) if kind in _WITH_TOWER else None,
        head_size=text.size("head_dim", Model.head_size),
        vocabulary=text.size("vocab_size"),
        tied=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
        context=text.size("max_position_embeddings", Model.context),
        recurrent=_recurrent(text) if kind.startswith("qwen3_5") else None,
    )
    if model.heads % model.kv_heads:
        raise text.wrong("num_key_value_heads", f"a divisor of num_attention_heads, {model.heads}")
    return _with_experts(model, text) if "moe" in kind else model


def _with_experts(model: Model, text: _Section) -> Model:
    experts = text.size("num_local_experts" if text.get("num_local_experts") else "num_experts")  # renamed on saving
    if (per_token := text.size("num_experts_per_tok")) > experts:
        raise text.wrong("num_experts_per_tok", f"at most the {experts} experts")
    if text.get("mlp_only_layers"):
        raise text.wrong("mlp_only_layers", "empty: the planner takes every layer for sparse")
    if text.size("decoder_sparse_step", 1) != 1:
        raise text.wrong("decoder_sparse_step", "1: the planner takes every layer for sparse")
    shared = text.size("shared_expert_intermediate_size") if model.recurrent else 0
    return replace(model, experts=experts, experts_per_token=per_token, shared_width=shared)


def _recurrent(text: _Section) -> Recurrent:
    interval, layers = text.size("full_attention_interval", Recurrent.interval), text.size("num_hidden_layers")
    if (kinds := text.get("layer_types")) is not None:
        interval = kinds.index(_FULL) + 1 if isinstance(kinds, list) and _FULL in kinds else layers + 1
        if kinds != [_LINEAR if (index + 1) % interval else _FULL for index in range(layers)]:
            raise text.wrong("layer_types", f"a list of {layers} layers, with {_FULL} at even intervals")
    fields = ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    return Recurrent(*(text.size(f"linear_{field}") for field in fields), interval)  # type: ignore[call-arg]


def _tower(vision: _Section, has_deepstack: bool) -> Tower:
    if not isinstance(levels := vision.get("deepstack_visual_indexes") if has_deepstack else [], list):
        raise vision.wrong("deepstack_visual_indexes", "a list of blocks")
    return Tower(
        vision.size("depth"),
        vision.size("hidden_size"),
        vision.size("intermediate_size"),
        len(levels),
        vision.size("num_position_embeddings", Tower.positions),
        vision.size("patch_size", Tower.patch),
        vision.size("spatial_merge_size", Tower.merge),
        vision.size("temporal_patch_size", Tower.pair),
    )

"""From what a user calls a model to its sizes: a published name, a `config.json`, a folder or a hub name."""

import json
import re
from dataclasses import replace
from pathlib import Path

from vlkernels.models import FAMILIES, family_named
from vlkernels.models.config_json import ConfigSection
from vlkernels.models.family import Family
from vlkernels.models.generic_sizes import read_generic, read_quantization
from vlkernels.models.sizes import ModelSizes


def _of(family: Family, model: ModelSizes) -> ModelSizes:
    return replace(model, runs_on_megatron=family.runs_on_megatron)


BUILT_IN = {name: _of(family, model) for family in FAMILIES for name, model in family.published.models.items()}
_CHOICES = f"pass one of {', '.join(BUILT_IN)}, a hub name, or a config.json or its folder"


def find_model(name: str) -> ModelSizes:
    for family in FAMILIES:
        if (model := family.published.find(name)) and not Path(name).exists():
            return _of(family, model)
    path = Path(name).expanduser()
    if path.is_dir():
        return _read_config(path / "config.json", str(path))
    if path.exists() or path.suffix == ".json":
        return _read_config(path, str(path.parent))
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return _read_config(_download_config(name), name)
    raise ValueError(f"unknown model {name}; {_CHOICES}")


def _download_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's errors, and those of whichever HTTP client it has, share no base
        raise ValueError(
            f"{name} is no file, and the hub gave no config.json for it ({type(error).__name__}); {_CHOICES}"
        ) from error


def _read_config(file: Path, name: str) -> ModelSizes:
    try:
        config = ConfigSection(json.loads(file.read_bytes()), file)
    except OSError as error:
        raise ValueError(f"cannot read {file} ({error.strerror}); {_CHOICES}") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{file} is not JSON ({error}); restore the model's config") from error
    if not isinstance(model_type := config.get("model_type"), str):
        raise config.wrong("model_type", "the name of an architecture")
    family = family_named(model_type)
    model = _of(family, family.published.read_config(config)) if family else read_generic(config)
    return replace(model, name=name, quantization=read_quantization(config))

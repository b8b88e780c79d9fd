"""Results in the form that the installed Transformers returns them."""

import inspect
from collections.abc import Mapping
from dataclasses import fields
from typing import NoReturn, get_args

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlkernels.frameworks.transformers_releases import CACHE_NAMES

NO_CACHE_MESSAGE = "the packed path built no key-value cache; pass use_cache=True to the call whose cache you need"


class UnbuiltCache:
    """Stands where the stock model would return a cache by default. With None, decoding from it would go unnoticed."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(NO_CACHE_MESSAGE)


def unbuilt_cache(decoder: PreTrainedModel, inputs: Mapping[str, object]) -> UnbuiltCache | None:
    checkpointing = decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled()
    has_default_cache = inputs.get("use_cache") is None and decoder.config.use_cache and not checkpointing
    return UnbuiltCache() if has_default_cache else None


def wants_recordings(inputs: Mapping[str, object], config: PreTrainedConfig) -> str | None:
    """Name the flag that asks for every layer's states or attention weights."""
    for flag in ("output_hidden_states", "output_attentions"):
        value = getattr(config, flag, None) if inputs.get(flag) is None else inputs[flag]
        if value is not None and value is not False:
            return flag
    return None


def build_output(module: PreTrainedModel, inputs: Mapping[str, object], **values: object) -> object:
    """Build the output class that the module's forward declares, from those values that it has fields for."""
    declared = inspect.signature(type(module).forward).return_annotation  # the class, or `tuple | ` it
    output_class = (declared, *get_args(declared))[-1]
    if output_class is torch.Tensor:  # a tower without DeepStack declares this, and returns that
        output_class = BaseModelOutputWithPooling
    values |= dict.fromkeys(CACHE_NAMES, values.get("cache"))
    output = output_class(**{field.name: values[field.name] for field in fields(output_class) if field.name in values})
    as_dict = module.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
    return output if as_dict else output.to_tuple()

"""The registry of tuned families. No code outside this package looks at a model's name. Importing it loads no torch."""

from typing import TYPE_CHECKING

from vlkernels.models import generic, qwen2, qwen2_5_vl, qwen3, qwen3_5, qwen3_vl
from vlkernels.models.family import Family
from vlkernels.packing.architecture import FULL_ATTENTION, LINEAR_ATTENTION, Architecture

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

FAMILIES = (qwen3_vl.FAMILY, qwen3_5.FAMILY, qwen3_5.TEXT_FAMILY, qwen3.FAMILY, qwen2_5_vl.FAMILY, qwen2.FAMILY)
EXAMPLE_HUB_NAME = "Qwen/Qwen3-VL-2B-Instruct"  # for messages
_BY_TYPE = {model_type: family for family in FAMILIES for model_type in family.classes}


def family_named(model_type: str) -> Family | None:
    """Return the tuned family that has this `model_type`, if there is one."""
    return _BY_TYPE.get(model_type)


def find_family(config: "PreTrainedConfig") -> Family | None:
    """Return the tuned family that runs a model of this config, if there is one."""
    family = _named_family(config)
    return None if family is None or family.needs_generic_path(config) else family


def _named_family(config: "PreTrainedConfig") -> Family | None:
    """Return the family that the config names, or a class that it extends."""
    model_types = (getattr(holder, "model_type", "") for holder in (config, *type(config).__mro__))
    return next(filter(None, map(family_named, model_types)), None)


def family_of(config: "PreTrainedConfig") -> Family:
    """Return the tuned family of a config, or raise a TypeError."""
    if family := find_family(config):
        return family
    kinds = getattr(getattr(config, "text_config", config), "layer_types", None) or ()
    unknown = [kind for kind in dict.fromkeys(kinds) if kind not in (FULL_ATTENTION, LINEAR_ATTENTION)]
    layers = f", whose {' and '.join(unknown)} layers cannot run on a pack" if unknown else ""
    if _named_family(config) and not unknown:
        layers = ", whose rotary embedding changes with the length"
    raise TypeError(
        f"vlkernels does not support {getattr(config, 'model_type', type(config).__name__)} models here{layers}; "
        f"it supports {', '.join(_BY_TYPE)}"
    )


def architecture_of(config: "PreTrainedConfig") -> Architecture:
    """Describe any model. A tuned family's model is refused if it has a kind of layer that cannot run on a pack."""
    if (family := find_family(config)) is None:
        return generic.architecture(config)
    architecture = family.architecture(config)
    known = [FULL_ATTENTION, LINEAR_ATTENTION] if family.has_recurrent_layers else [FULL_ATTENTION]
    if unknown := [kind for kind in architecture.layers if kind not in known]:
        raise ValueError(
            f"{len(unknown)} of this model's {len(architecture.layers)} layers are {unknown[0]}, but a pack runs only "
            f"on {' and '.join(known)}; turn them off in the config, or train this model without vlkernels"
        )
    return architecture


def megatron_refusal(config: "PreTrainedConfig") -> str | None:
    """Say why this model cannot run packs under Megatron, or return None if it can."""
    try:
        family = family_of(config)  # the generic path runs only under Transformers
        architecture_of(config)
    except (TypeError, ValueError) as error:
        return str(error)
    return None if family.runs_on_megatron else f"{family.name} runs on a pack only under Transformers"

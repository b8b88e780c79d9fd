"""What each supported model is. A driver asks here, and never looks at a model's name."""

from typing import Any

from vlkernels.families import qwen3, qwen3_5, qwen3_vl
from vlkernels.families.family import Family
from vlkernels.packing.architecture import FULL_ATTENTION, LINEAR_ATTENTION, Architecture

FAMILIES = (qwen3_vl.FAMILY, qwen3_5.FAMILY, qwen3_5.TEXT_FAMILY, qwen3.FAMILY)
_BY_TYPE = {model_type: family for family in FAMILIES for model_type in family.classes}


def family_of(config: Any) -> Family:
    """By the `model_type` of a Transformers config, or of a class that it extends."""
    for holder in (config, *type(config).__mro__):
        if family := _BY_TYPE.get(getattr(holder, "model_type", "")):
            return family
    raise TypeError(
        f"vlkernels does not support {getattr(config, 'model_type', type(config).__name__)} models"
        f"{unknown_layers_of(config)}; it supports {', '.join(_BY_TYPE)}"
    )


def unknown_layers_of(config: Any) -> str:
    """For the refusal of another model: a clause on the kinds of its layers that no family has, if there are any."""
    kinds = getattr(getattr(config, "text_config", config), "layer_types", None) or ()
    unknown = [kind for kind in dict.fromkeys(kinds) if kind not in (FULL_ATTENTION, LINEAR_ATTENTION)]
    return f", whose {' and '.join(unknown)} layers cannot run on a pack" if unknown else ""


def architecture_of(config: Any) -> Architecture:
    """Refuses a kind of layer that the runtime cannot run on a pack."""
    architecture = family_of(config).architecture(config)
    known = [FULL_ATTENTION, LINEAR_ATTENTION] if architecture.delta_net else [FULL_ATTENTION]
    if unknown := [kind for kind in architecture.layers if kind not in known]:
        raise ValueError(
            f"{len(unknown)} of this model's {len(architecture.layers)} layers are {unknown[0]}, but a pack runs only "
            f"on {' and '.join(known)}; turn them off in the config, or train this model without vlkernels"
        )
    return architecture

"""What each supported model is. A driver asks here, and never looks at a model's name."""

from typing import Any

from vlkernels.families import qwen3, qwen3_vl
from vlkernels.families.family import Family
from vlkernels.packing.architecture import FULL_ATTENTION, Architecture

FAMILIES = (qwen3_vl.FAMILY, qwen3.FAMILY)
_BY_TYPE = {model_type: family for family in FAMILIES for model_type in family.classes}


def family_of(config: Any) -> Family:
    """By the `model_type` of a Transformers config, or of a class that it extends."""
    for holder in (config, *type(config).__mro__):
        if family := _BY_TYPE.get(getattr(holder, "model_type", "")):
            return family
    raise TypeError(
        f"vlkernels does not support {getattr(config, 'model_type', type(config).__name__)} models; "
        f"it supports {', '.join(_BY_TYPE)}"
    )


def architecture_of(config: Any) -> Architecture:
    """Refuses a kind of layer that the runtime cannot run on a pack."""
    architecture = family_of(config).architecture(config)
    if unknown := [kind for kind in architecture.layers if kind != FULL_ATTENTION]:
        raise ValueError(
            f"{len(unknown)} of this model's {len(architecture.layers)} layers are {unknown[0]}, but a pack runs only "
            f"on {FULL_ATTENTION}; turn them off in the config, or train this model without vlkernels"
        )
    return architecture

"""What each supported model is. A driver asks here, and never looks at a model's name."""

from typing import Any

from vlkernels.models import generic, qwen3, qwen3_5, qwen3_vl
from vlkernels.models.family import Family
from vlkernels.packing.architecture import FULL_ATTENTION, LINEAR_ATTENTION, Architecture

FAMILIES = (qwen3_vl.FAMILY, qwen3_5.FAMILY, qwen3_5.TEXT_FAMILY, qwen3.FAMILY)
_BY_TYPE = {model_type: family for family in FAMILIES for model_type in family.classes}


def family_of(config: Any) -> Family:
    """The tuned family, by the `model_type` of a Transformers config or of a class that it extends."""
    if family := _tuned_family(config):
        return family
    raise TypeError(
        f"vlkernels does not support {getattr(config, 'model_type', type(config).__name__)} models here"
        f"{unknown_layers_of(config)}; it supports {', '.join(_BY_TYPE)}"
    )


def _tuned_family(config: Any) -> Family | None:
    model_types = (getattr(holder, "model_type", "") for holder in (config, *type(config).__mro__))
    return next((_BY_TYPE[model_type] for model_type in model_types if model_type in _BY_TYPE), None)


def unknown_layers_of(config: Any) -> str:
    """For the refusal of another model: a clause on the kinds of its layers that no family has, if there are any."""
    kinds = getattr(getattr(config, "text_config", config), "layer_types", None) or ()
    unknown = [kind for kind in dict.fromkeys(kinds) if kind not in (FULL_ATTENTION, LINEAR_ATTENTION)]
    return f", whose {' and '.join(unknown)} layers cannot run on a pack" if unknown else ""


def architecture_of(config: Any) -> Architecture:
    """Describe any model. Of a tuned family, a kind of layer that cannot run on a pack is refused."""
    if (family := _tuned_family(config)) is None:
        return generic.architecture(config)
    architecture = family.architecture(config)
    known = [FULL_ATTENTION, LINEAR_ATTENTION] if architecture.delta_net else [FULL_ATTENTION]
    if unknown := [kind for kind in architecture.layers if kind not in known]:
        raise ValueError(
            f"{len(unknown)} of this model's {len(architecture.layers)} layers are {unknown[0]}, but a pack runs only "
            f"on {' and '.join(known)}; turn them off in the config, or train this model without vlkernels"
        )
    return architecture

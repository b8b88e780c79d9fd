"""Finding the language model inside whatever wraps it, and choosing its path: tuned or generic."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from vlkernels.backends.transformers.generic import forward as generic
from vlkernels.backends.transformers.generic.parts import GenericParts
from vlkernels.backends.transformers.protocol import Parts, Seam
from vlkernels.backends.transformers.replacement import settings_of
from vlkernels.backends.transformers.tuned import seams as tuned
from vlkernels.backends.transformers.tuned.forward import causal_lm_forward
from vlkernels.backends.transformers.tuned.parts import TunedParts
from vlkernels.frameworks.wrapped_modules import is_a
from vlkernels.models import FAMILIES, find_family
from vlkernels.models.family import Family


class ModelPath(NamedTuple):
    parts: Callable[[PreTrainedModel], Parts]
    model_forward: Callable[..., object]  # replaces the language model's own
    seams: Callable[[PreTrainedModel], Iterator[Seam]]  # the replacements inside it


_TUNED = ModelPath(TunedParts.of, causal_lm_forward, tuned.seams)
_GENERIC = ModelPath(GenericParts, generic.model_forward, generic.seams)
_TUNED_CLASSES = {name for family in FAMILIES for name in family.classes.values()}


def path_of(lm: PreTrainedModel) -> ModelPath:
    """Choose the model's path. A patched model keeps the one that it has."""
    if (settings := settings_of(lm)) is not None:
        return _TUNED if settings.generic is None else _GENERIC
    return _TUNED if _family_of(lm) and not why_generic(lm) else _GENERIC


def why_generic(lm: PreTrainedModel) -> str | None:
    """Say why an unpatched model of a tuned family takes the generic path, if that is for its user's code."""
    if (family := _family_of(lm)) and family.is_generic_if_modified and (name := tuned.modification(lm)):
        return (
            f"this {family.name} has code of its own in {name}, so it takes the generic path, without the fused layers "
            "and the chunked tower. If that code only wraps the model, call vlkernels.patch before wrapping"
        )
    return None


def _family_of(lm: PreTrainedModel) -> Family | None:
    return find_family(lm.config) if is_a(lm, _TUNED_CLASSES) else None


def parts_of(lm: PreTrainedModel) -> Parts:
    return path_of(lm).parts(lm)


def find_lm(model: object) -> PreTrainedModel:
    """Return the outermost Transformers model with a language-model head."""
    found = _language_models(model) if isinstance(model, nn.Module) else []
    if len(found) != 1:
        holds = f", which holds {len(found)}" if found else ""
        raise TypeError(
            "expected one Transformers model with a language-model head, such as AutoModelForCausalLM or "
            f"AutoModelForImageTextToText gives, bare or wrapped by PEFT, DDP or FSDP2; got {type(model).__name__}"
            f"{holds}"
        )
    return found[0]


def _language_models(module: nn.Module) -> list[PreTrainedModel]:
    if isinstance(module, PreTrainedModel) and module.get_output_embeddings() is not None:
        return [module]
    return list(dict.fromkeys(lm for child in module.children() for lm in _language_models(child)))

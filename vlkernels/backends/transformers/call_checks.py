"""What every packed call checks of a Transformers model before it plans its job."""

from torch import nn
from transformers import PreTrainedModel

from vlkernels.backends.transformers.parts import find_lm, parts_of
from vlkernels.backends.transformers.patching import reclaim_forward
from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings, settings_of
from vlkernels.backends.transformers.wrappers import check_wrappers, per_sequence_method


def patched_lm(model: nn.Module, caller: str) -> tuple[PreTrainedModel, Parts, PatchSettings]:
    """Return the language model inside any wrappers, with its parts and settings, or raise if it is not patched."""
    lm = find_lm(model)
    if (settings := settings_of(lm)) is None:
        raise ValueError(f"{caller} needs a patched model; call vlkernels.patch(model) first")
    reclaim_forward(lm, settings)
    return lm, parts_of(lm), settings


def check_setup(model: nn.Module, lm: PreTrainedModel, parts: Parts, caller: str) -> None:
    """Refuse what has been turned on or wrapped since the patch, and cannot run on a pack."""
    if reason := parts.unsupported_setup() or per_sequence_method(model, parts.embedding):
        raise ValueError(f"{caller} does not support {reason}; turn it off, or call the model itself")
    check_wrappers(lm, parts.tower)


def check_model(model: nn.Module) -> None:
    """Make a generic model's check on first use now, so that a trainer learns of a refusal as it starts."""
    _, parts, _ = patched_lm(model, "check_model")
    parts.check_on_first_use(model)

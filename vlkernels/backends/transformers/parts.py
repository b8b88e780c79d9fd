"""Finding a supported language model inside whatever wraps it, and its parts."""

from functools import cached_property
from typing import Any

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper

from vlkernels.backends.transformers.generic.parts import GenericParts
from vlkernels.backends.transformers.replacement import unwrapped
from vlkernels.models import FAMILIES, architecture_of, family_of

_TUNED = [name for family in FAMILIES for name in family.classes.values()]


class ModelParts:
    """The parts of a tuned family's base model, `lm.model`. In a text model that is itself the decoder."""

    def __init__(self, base: Any) -> None:
        self.base, self.family, self.architecture = base, family_of(base.config), architecture_of(base.config)
        self.config = base.config.get_text_config()
        self.decoder = getattr(base, self.family.decoder) if self.family.decoder else base
        self.tower = getattr(base, self.family.tower) if self.family.tower else None

    @property
    def layers(self) -> list[Any]:
        """The decoder's layers, inside any wrapper for checkpointing or compilation."""
        return unwrapped(self.decoder.layers, "input_layernorm")

    @property
    def embedding(self) -> Any:
        return self.decoder.embed_tokens

    @cached_property
    def checkpoint_wrappers(self) -> int:
        """PyTorch's, in the layer that has most. They cannot be switched off for a call."""
        return max(sum(isinstance(m, CheckpointWrapper) for m in layer.modules()) for layer in self.decoder.layers)


Parts = ModelParts | GenericParts


def parts_of(lm: Any) -> Parts:
    return ModelParts(lm.model) if is_a(lm, _TUNED) else GenericParts(lm)


def head_of(lm: Any, parts: Parts) -> nn.Module:
    """The module, or the list of them, that turns hidden states into logits."""
    return lm.lm_head if isinstance(parts, ModelParts) else parts.head


def find_lm(model: Any) -> Any:
    """The outermost Transformers model with a language-model head."""
    found = _language_models(model) if isinstance(model, nn.Module) else []
    if len(found) != 1:
        raise TypeError(
            "expected one Transformers model with a language-model head, such as AutoModelForCausalLM or "
            f"AutoModelForImageTextToText gives, bare or wrapped by PEFT, DDP or FSDP2; got {type(model).__name__}"
            + f", which holds {len(found)}"
            * bool(found)
        )
    return found[0]


def _language_models(module: Any) -> list[Any]:
    if is_a(module, _TUNED) or (is_a(module, ["PreTrainedModel"]) and module.get_output_embeddings() is not None):
        return [module]
    return list(dict.fromkeys(lm for child in module.children() for lm in _language_models(child)))


def is_a(module: nn.Module, class_names: Any) -> bool:
    return any(base.__name__ in class_names for base in type(module).__mro__)

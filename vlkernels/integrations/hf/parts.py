"""Finding a supported language model inside whatever wraps it, and its parts."""

from functools import cached_property
from typing import Any

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper

from vlkernels.families import FAMILIES, architecture_of, family_of, unknown_layers_of


class ModelParts:
    """Of a base model, which is `lm.model`. In a text model the base model is itself the decoder."""

    def __init__(self, base: Any) -> None:
        self.base, self.family, self.architecture = base, family_of(base.config), architecture_of(base.config)
        self.config = base.config.get_text_config()
        self.decoder = getattr(base, self.family.decoder) if self.family.decoder else base
        self.tower = getattr(base, self.family.tower) if self.family.tower else None

    @cached_property
    def checkpoint_wrappers(self) -> int:
        """PyTorch's, in the layer that has most. They cannot be switched off for a call."""
        return max(sum(isinstance(m, CheckpointWrapper) for m in layer.modules()) for layer in self.decoder.layers)


def find_lm(model: Any) -> Any:
    """The module with `model` and `lm_head`."""
    classes = [name for family in FAMILIES for name in family.classes.values()]
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = [module for module in modules if is_a(module, classes)]
    if len(found) != 1:
        detail = f", which holds {len(found)}" if found else unknown_layers_of(getattr(model, "config", None))
        raise TypeError(
            f"expected one Transformers {', '.join(classes[:-1])} or {classes[-1]}, bare or wrapped by PEFT, DDP or "
            f"FSDP2; got {type(model).__name__}{detail}"
        )
    return found[0]


def is_a(module: nn.Module, class_names: Any) -> bool:
    return any(base.__name__ in class_names for base in type(module).__mro__)

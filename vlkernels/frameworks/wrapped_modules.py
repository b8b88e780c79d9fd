"""Finding a module inside the wrappers of PEFT, of activation checkpointing and of `torch.compile`."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import nn


def peft_copies(modules: Iterable[nn.Module]) -> list[Any]:
    """Unwrap each module from any PEFT model. For one in `modules_to_save`, list the original and every copy."""
    found = []
    module: Any
    for module in modules:
        if "modules_to_save" in module._modules:
            found += peft_copies([module.original_module, *module.modules_to_save.values()])
        elif hasattr(type(module), "get_base_model"):
            found += peft_copies([module.get_base_model()])
        else:
            found.append(module)
    return found


def unwrapped(layers: Iterable[nn.Module], child: str) -> list[Any]:
    """List the layers themselves, which are known inside any wrapper by having a submodule named `child`."""
    return [next(module for module in copy.modules() if child in module._modules) for copy in peft_copies(layers)]


def is_a(module: nn.Module, class_names: Collection[str]) -> bool:
    """Tell whether the module's class has one of these names, or extends one that has, as FSDP2's classes do."""
    return any(base.__name__ in class_names for base in type(module).__mro__)

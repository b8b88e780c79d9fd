"""Replacing one module's `forward`, reversibly. No class, global, config or parameter is touched."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from vlkernels.distributed.communicator import Communicator
from vlkernels.runtime import settings as runtime


@dataclass
class PatchSettings(runtime.Settings):
    """Shared by all the replaced modules of one model."""

    cp: Communicator | None = None
    offload: bool = False
    keep_logits: bool | None = None  # None: only in evaluation
    tile_mlp: bool = True
    active: bool = True
    has_routers: bool = False  # whether their forwards are replaced
    had_hub_kernels: bool = False  # before the patch turned them off
    generic: Any = None  # the `GenericState` of a model of no tuned family
    warned: set[str] = field(default_factory=set)

    @property
    def cp_size(self) -> int:
        return self.cp.size if self.cp else 1

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self.warned:
            self.warned.add(topic or message)
            warnings.warn(f"vlkernels: {message}", stacklevel=2)


class _FirstPatchSettings(PatchSettings):
    """Those of a model that the first release pickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = {name: value for name, value in state.items() if name != "peers"}  # a process group is never pickled
        vars(self).update(options, keep_logits=state["keep_logits"] or None)
        self.__class__ = PatchSettings  # type: ignore[assignment]


Settings = _FirstPatchSettings  # the name in those pickles


class Replacement:
    """Stands in for `module.forward`. It is an object, not a closure, so a copied or pickled model gets its own."""

    def __init__(self, module: Any, function: Callable[..., Any], settings: PatchSettings) -> None:
        self.module, self.function, self.settings = module, function, settings
        self._previous = vars(module).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self, *args, **kwargs) if self.settings.active else self.stock(*args, **kwargs)

    @property
    def stock(self) -> Callable[..., Any]:
        return self._previous or partial(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.stock)  # `generate` and trainers read it

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments, all as keywords."""
        if not args:
            return dict(kwargs)
        self.__signature__.bind(*args, **kwargs)
        return dict(zip(self.__signature__.parameters, args, strict=False)) | kwargs

    def install(self) -> None:
        self.module.forward = self

    def remove(self) -> None:
        if self._previous is None:
            del self.module.forward
        else:
            self.module.forward = self._previous


def settings_of(lm: nn.Module) -> PatchSettings | None:
    return vars(lm).get("_vlkernels")


def peft_copies(modules: Iterable[Any]) -> list[Any]:
    """Each module inside any PEFT model around it or, where PEFT saves it whole, the original and every copy."""
    found = []
    for module in modules:
        if "modules_to_save" in module._modules:
            found += peft_copies([module.original_module, *module.modules_to_save.values()])
        elif hasattr(type(module), "get_base_model"):
            found += peft_copies([module.get_base_model()])
        else:
            found.append(module)
    return found


def unwrapped(layers: Iterable[nn.Module], child: str) -> list[Any]:
    """The layers themselves, inside any wrapper for checkpointing or compilation."""
    return [next(module for module in copy.modules() if child in module._modules) for copy in peft_copies(layers)]

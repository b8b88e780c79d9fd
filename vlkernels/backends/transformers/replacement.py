"""Replacing one module's `forward`, reversibly. No class, global, config or parameter is touched."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from vlkernels.distributed.communicator import Communicator
from vlkernels.runtime.settings import Settings


@dataclass
class PatchSettings(Settings):
    """The options and the state that all the replaced modules of one model share."""

    cp: Communicator | None = None
    offload: bool = False
    keep_logits: bool | None = None  # None: only in evaluation
    tile_mlp: bool = True
    active: bool = True  # False after `unpatch`
    had_hub_kernels: bool = False  # before the patch turned them off
    generic: Any = None  # the `GenericState` of a model on the generic path
    warned: set[str] = field(default_factory=set)

    @property
    def cp_size(self) -> int:
        return self.cp.size if self.cp else 1

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self.warned:
            self.warned.add(topic or message)
            warnings.warn(f"vlkernels: {message}", stacklevel=2)


class Replacement:
    """Stands in for `module.forward`, and calls `function(self, ...)`.

    It is an object and not a closure, so that a copied or pickled model gets its own.
    """

    def __init__(self, module: nn.Module, function: Callable[..., object], settings: PatchSettings) -> None:
        self.module: Any = module
        self.function, self.settings = function, settings
        self._previous = vars(module).get("forward")

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.function(self, *args, **kwargs) if self.settings.active else self.stock(*args, **kwargs)

    @property
    def stock(self) -> Callable[..., Any]:
        """The forward that was replaced."""
        return self._previous or partial(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.stock)  # `generate` and trainers read it

    def by_name(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> dict[str, Any]:
        """Return a call's arguments, all as keywords."""
        if not args:
            return dict(kwargs)
        self.__signature__.bind(*args, **kwargs)
        return {**dict(zip(self.__signature__.parameters, args, strict=False)), **kwargs}

    def install(self) -> None:
        self.module.forward = self

    def remove(self) -> None:
        if self._previous is None:
            del self.module.forward
        else:
            self.module.forward = self._previous


def settings_of(lm: nn.Module) -> PatchSettings | None:
    """Return the language model's settings, or None if it is not patched."""
    return vars(lm).get("_vlkernels")

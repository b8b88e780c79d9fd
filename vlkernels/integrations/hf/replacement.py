"""Replacing one module's `forward`, reversibly. No class, global, config or parameter is touched."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from vlkernels.distributed.communicator import Communicator
from vlkernels.packing.chunks import DEFAULT_CHUNK_PATCHES


@dataclass
class Settings:
    """Shared by all the replaced modules of one model."""

    comm: Communicator | None = None
    vision_chunk: int = DEFAULT_CHUNK_PATCHES
    backend: str = "auto"
    all_to_all: int | None = None
    offload: bool = False
    keep_logits: bool | None = None  # None: only in evaluation
    tile_mlp: bool = True
    active: bool = True
    warned: set[str] = field(default_factory=set)

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self.warned:
            self.warned.add(topic or message)
            warnings.warn(f"vlkernels: {message}", stacklevel=2)


class Replacement:
    """Stands in for `module.forward`. It is an object, not a closure, so a copied or pickled model gets its own."""

    def __init__(self, module: Any, function: Callable[..., Any], settings: Settings) -> None:
        self.module, self.function, self.settings = module, function, settings
        self._previous = vars(module).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self, *args, **kwargs) if self.settings.active else self.stock(*args, **kwargs)

    @property
    def stock(self) -> Callable[..., Any]:
        return self._previous or type(self.module).forward.__get__(self.module)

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


def is_plain(module: nn.Module, class_suffix: str) -> bool:
    """Whether a kernel may stand in for the module: no adapter, FSDP unit, hook or other patch would be skipped."""
    kind = type(module)
    stock = kind.__module__.startswith(("torch.nn.modules", "transformers.")) and kind.__name__.endswith(class_suffix)
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return stock and not hooked and "forward" not in vars(module)


def settings_of(host: nn.Module) -> Settings | None:
    return vars(host).get("_vlkernels")

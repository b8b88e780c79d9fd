"""Kernels and drop-in modules that share a video prompt among the completions of a GRPO group."""

import sys
from importlib import import_module
from types import ModuleType

import lazy_loader
import wrapt

__version__ = "0.3.0"
_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_BENEATH_THE_OPS = tuple(f"{__name__}.{name}" for name in ("ops", "layout", "native"))


def __getattr__(name: str) -> object:
    if name in __all__:
        import_module(f"{__name__}.ops.registry")
    return globals().setdefault(name, _import_name(name))


@wrapt.when_imported("torch")
def _register_ops(_: ModuleType) -> None:
    """A program may load a saved graph without touching any of our names."""
    ours = [module for name, module in list(sys.modules.items()) if name.startswith(_BENEATH_THE_OPS)]
    if not any(getattr(module.__spec__, "_initializing", False) for module in ours):  # it is importing torch itself
        import_module(f"{__name__}.ops.registry")

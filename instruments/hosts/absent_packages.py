"""Megatron-Bridge's training config imports these loggers, data loaders and quantisers. An update calls none."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock

_ABSENT = ("megatron.energon", "modelopt", "mlflow", "swanlab", "matplotlib", "webdataset", "pynvml")


class _Base:
    def __init__(self, *args, **kwargs):
        pass

    __class_getitem__ = classmethod(lambda kind, _: kind)


class _Empty(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (_Base,), {}) if name[0].isupper() else MagicMock()  # classes get subclassed


class _LastResort:
    """Behind the real finders, so a package that is installed wins."""

    def find_spec(self, name, path, target=None):
        return (
            ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(tuple(f"{n}." for n in _ABSENT)) else None
        )

    def create_module(self, spec):
        return _Empty(spec.name)

    def exec_module(self, module):
        pass


def install():
    sys.meta_path.append(_LastResort())

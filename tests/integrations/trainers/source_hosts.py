"""What slime and NeMo-RL import or call beside their training step, for a machine with no GPU and no Ray cluster."""

import pickle
import sys
import tempfile
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import psutil
import pytest
import torch

UNUSED_BY_BRIDGE = ("matplotlib", "megatron.energon", "mlflow", "modelopt", "scipy", "soundfile", "webdataset")


class _Blank(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        value = (
            type(name, (), {"__class_getitem__": classmethod(lambda kind, _: kind)})
            if name[0].isupper()
            else MagicMock()
        )
        setattr(self, name, value)
        return value


class _BlankPackages(MetaPathFinder, Loader):
    def __init__(self, names):
        self._prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(self._prefixes) else None

    def create_module(self, spec):
        return _Blank(spec.name)

    def exec_module(self, module):
        pass


def need(host, *unused):
    """Skip the calling module without the host. The `unused` packages, if they are absent, import as empty ones."""
    if find_spec(host) is None:
        pytest.skip(f"{host} has no wheel, and is not installed", allow_module_level=True)
    sys.meta_path.append(_BlankPackages([name for name in unused if name not in sys.modules and not find_spec(name)]))

    import ray

    ray.init = MagicMock(side_effect=AssertionError("the tests start no Ray"))
    ray.put, ray.get, ray.get_gpu_ids = _put, _get, lambda: [0]
    torch.cuda.mem_get_info = lambda *_: (psutil.virtual_memory().total,) * 2
    torch.cuda.get_device_name = lambda *_: "cpu"
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=9, minor=0, total_memory=2**36)
    torch._C._host_emptyCache = lambda: None


STORE = SimpleNamespace(folder=None, reads=[])  # Ray's object store, as files that every rank can read


def _put(value):
    with tempfile.NamedTemporaryFile(dir=STORE.folder, delete=False) as file:
        pickle.dump(value, file)
    return Path(file.name)


def _get(reference):
    if isinstance(reference, list):
        return [_get(one) for one in reference]
    STORE.reads.append(reference)
    return pickle.loads(reference.read_bytes())

import json
import os
import tempfile
from types import SimpleNamespace

_OFFLINE_FOR_TRAINED = os.environ.get("HF_HUB_OFFLINE", "0")  # only the tests of trained weights may download
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", DO_NOT_TRACK="1", GLOO_SOCKET_IFNAME="lo")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a device would spoil the forked ranks
# The shipped budget holds. Small models fit whole in it, so a test of recomputation has to give another.
os.environ.pop("VLKERNELS_ACTIVATION_BUDGET", None)

_cache = tempfile.TemporaryDirectory()  # the findings of a developer's own `doctor` run must not steer the tests
os.environ["VLKERNELS_CACHE_DIR"] = _cache.name

import pytest
import torch
from huggingface_hub import constants as hub_constants
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    from tests.support import interpreter

    interpreter.install()

from vlkernels.ops import checks, findings

# The tests are of the kernels, and not of what would replace them. The `first_use` fixture brings the checks back.
real_passes, checks.passes = checks.passes, lambda *_: True

torch.backends.cudnn.allow_tf32 = False  # or the stock patch embedding is no fp32 reference
torch.set_num_threads(1)  # the tests run side by side, on tiny tensors

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    os.environ["HF_HUB_OFFLINE"] = offline = _OFFLINE_FOR_TRAINED if item.get_closest_marker("trained") else "1"
    hub_constants.HF_HUB_OFFLINE = offline.upper() in hub_constants.ENV_VARS_TRUE_VALUES
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded_with_poisoned_buffers(monkeypatch):
    """Buffers from `new_empty` start as NaN, so a row that no kernel writes fails its test."""
    torch.manual_seed(0)
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        buffer = new_empty(self, *args, **kwargs)
        real = type(buffer) is torch.Tensor and not buffer.is_meta
        return buffer.fill_(torch.nan) if real and buffer.is_floating_point() else buffer

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def first_use(tmp_path, monkeypatch):
    """Kernels check themselves, as on a machine where nothing has run yet."""
    folder = tmp_path / "cache"

    def restart():
        for memory in (checks._known, checks._warned):
            memory.clear()
        for function in (checks._stack_digest, findings.load):
            function.cache_clear()

    def stored():
        return [json.loads(path.read_text()) for path in folder.glob("checks/*/*.json")]

    monkeypatch.setenv("VLKERNELS_CACHE_DIR", str(folder))
    monkeypatch.setattr(checks, "passes", real_passes)
    restart()
    yield SimpleNamespace(folder=folder, restart=restart, stored=stored)
    restart()

import os
import tempfile

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", DO_NOT_TRACK="1", GLOO_SOCKET_IFNAME="lo")

_cache = tempfile.TemporaryDirectory()  # the findings of a developer's own `doctor` run must not steer the tests
os.environ["VLKERNELS_CACHE_DIR"] = _cache.name

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    from tests.support import interpreter

    interpreter.install()

torch.backends.cudnn.allow_tf32 = False  # or the stock patch embedding is no fp32 reference
torch.set_num_threads(1)  # the tests run side by side, on tiny tensors

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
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

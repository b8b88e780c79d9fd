"""Settings that the engines read when they are imported. They keep every socket on loopback and every report off."""

import os
import tempfile
from pathlib import Path

from packaging.version import Version

from vlkernels.frameworks.framework import Framework

_cache = tempfile.TemporaryDirectory()
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    MASTER_ADDR="127.0.0.1",
    SGLANG_HOST_IP="127.0.0.1",
    VLLM_CACHE_ROOT=_cache.name,
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_WORKER_MULTIPROC_METHOD="spawn",
    OMP_NUM_THREADS="1",
    TORCHDYNAMO_DISABLE="1",
    PYTHONPATH=str(Path(__file__).parents[2]),  # spawned workers import the stand-ins
)
# With no device in sight vLLM keeps Triton, interpreted, and takes its V2 model runner. Older releases test V1.
if Version(Framework("vllm", ()).version or "0") >= Version("0.34"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
for name in ("VLKERNELS_ENABLE", "VLKERNELS_VISION_CHUNK"):
    os.environ.pop(name, None)

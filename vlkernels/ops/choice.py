"""Which attention back end, and which fused kernels, serve a call."""

import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from vlkernels.limits import BACKENDS
from vlkernels.ops import findings, library_cudnn, library_flash, library_torch
from vlkernels.ops.backend import Backend
from vlkernels.ops.sliced import Library, SlicedBackend, cached_slices

TRITON_HEAD_SIZES = range(16, 257)
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_MANY_SLICES = 128  # each slice is a call from Python; beyond this many, one Triton launch is the better bet

_examining = False


def check_backend_name(name: str) -> None:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"backend must be 'auto' or one of {', '.join(map(repr, BACKENDS))}, got {name!r}")


def obstacle(name: str, q: Tensor) -> str | None:
    """Why this back end cannot serve q."""
    if name == "torch":
        return None
    if name == "triton":
        if not _HAS_TRITON:
            return "needs Triton, which is not installed"
        return None if q.shape[-1] in TRITON_HEAD_SIZES else "needs a head size from 16 to 256"
    if not q.is_cuda or q.dtype not in (torch.bfloat16, torch.float16):
        return f"needs bfloat16 or float16 on a CUDA device, got {q.dtype} on {q.device}"
    if name == "cudnn":
        return None if q.shape[-1] <= 128 else "needs a head size of at most 128"
    return None if _flash_for(q) else "needs flash-attn 2, 3 or 4 for this GPU (pip install --pre flash-attn-4)"


def attention_backend(name: str, direction: str, q: Tensor, spans: bytes) -> Backend:
    if name == "auto":
        name = _best(direction, q, spans)
    elif reason := obstacle(name, q):
        raise ValueError(f"the {name!r} back end {reason}; use backend='auto'")
    elif f"attention/{name}" in _findings(q.device).failed:
        raise ValueError(f"the {name!r} back end failed `vlkernels doctor` on this device; use backend='auto'")
    if name == "triton":
        from vlkernels.ops import backend_triton

        return backend_triton
    library: Library = library_cudnn if name == "cudnn" else library_torch
    if name == "flash" and (flash := _flash_for(q)):
        library = library_flash.FlashLibrary(*flash)
    return SlicedBackend(library, merge_on="triton" if uses_kernel("merge", name, q) else "torch")


def _best(direction: str, q: Tensor, spans: bytes) -> str:
    default = ["triton", "torch"] if q.is_cuda else ["torch"]
    measured = _findings(q.device).fastest.get(findings.case_name(q.dtype, q.shape[-1], direction), [])
    if not q.is_cuda or (measured and len(cached_slices(spans, len(q))) > _MANY_SLICES):
        measured = []
    for name in [*measured, *default]:
        if name in BACKENDS and not obstacle(name, q) and is_trusted(f"attention/{name}", q.device):
            return name
    raise ValueError("every attention back end failed `vlkernels doctor` on this device; run it again to see why")


def uses_kernel(kernel: str, backend: str, tensor: Tensor) -> bool:
    """Whether one of the fused Triton kernels runs, and not its PyTorch reference. Meta tensors stand for a GPU's."""
    wanted = backend == "triton" or (backend != "torch" and (tensor.is_cuda or tensor.is_meta))
    return wanted and _HAS_TRITON and tensor.dtype != torch.float64 and is_trusted(kernel, tensor.device)


@torch.compiler.assume_constant_result
def is_trusted(kernel: str, device: torch.device) -> bool:
    if kernel in _findings(device).failed:
        _warn_once(kernel)
        return False
    return True


@contextmanager
def examining() -> Iterator[None]:
    """Inside, earlier findings are set aside, so that a kernel that failed can be examined again."""
    global _examining
    _examining = True
    try:
        yield
    finally:
        _examining = False


def _findings(device: torch.device) -> findings.Findings:
    return findings.Findings() if _examining else findings.load(device)


@cache
def _warn_once(kernel: str) -> None:
    warnings.warn(f"vlkernels: {kernel} failed `vlkernels doctor` on this device and is not used", stacklevel=2)


def _flash_for(q: Tensor) -> tuple[int, ModuleType] | None:
    return library_flash.installed(torch.cuda.get_device_capability(q.device)[0])

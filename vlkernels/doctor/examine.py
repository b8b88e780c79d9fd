"""The examination: each available kernel against its reference, and then against the clock."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from vlkernels.doctor.cases import Case, error_ratio, fused_cases, random_tensor
from vlkernels.layout.mask import Mask, spans_of
from vlkernels.measure import timed
from vlkernels.native.libraries import library_for
from vlkernels.ops import pack_frames
from vlkernels.ops.attention import attention
from vlkernels.ops.attention_ops import attention_backward, attention_forward
from vlkernels.ops.choice import BACKENDS, obstacle
from vlkernels.ops.findings import Findings, case_name

ALLOWED_ERROR_RATIO = 2.0
_LAYERS = 36  # a new batch brings new lengths, and each then serves this many calls


@dataclass(frozen=True)
class Result:
    kernel: str
    case: str
    status: str  # "ok", "failed" or "unavailable"
    note: str = ""
    error_ratio: float | None = None
    milliseconds: float | None = None
    reference_milliseconds: float | None = None


def examine(device: torch.device) -> Iterator[Result]:
    dtypes = (torch.bfloat16, torch.float16) if device.type == "cuda" else (torch.float32,)
    for dtype in dtypes:
        for dim in (128, 72, 64) if device.type == "cuda" else (128, 72):
            for backend in BACKENDS:
                yield from _attention(backend, dtype, dim, device)
    yield from _fused(dtypes[0], device)
    yield _pack_frames(device)


def conclude(results: list[Result]) -> Findings:
    failed = sorted({result.kernel for result in results if result.status == "failed"})
    fastest: dict[str, list[str]] = {}
    for result in sorted(results, key=lambda result: result.milliseconds or 0):
        if result.kernel.startswith("attention/") and result.milliseconds and result.kernel not in failed:
            fastest.setdefault(result.case, []).append(result.kernel.removeprefix("attention/"))
    return Findings(fastest, failed)


def _attention(backend: str, dtype: torch.dtype, dim: int, device: torch.device) -> Iterator[Result]:
    """Head size 128 is tried as the decoder uses it, and the others as the tower does."""
    kernel, on_gpu, decoder = f"attention/{backend}", device.type == "cuda", dim == 128
    forward, backward = (case_name(dtype, dim, direction) for direction in ("forward", "backward"))

    def inputs(mask: Mask, heads: int) -> list[Tensor]:
        sizes = (heads, *[max(1, heads // 4) if decoder else heads] * 2)
        return [random_tensor(mask.tokens, size, dim, dtype=dtype, device=device) for size in sizes]

    def mask_of(length: int) -> Mask:
        return (
            Mask.shared_prefix([(length, [length // 16] * 14 + [1, 37])])
            if decoder
            else Mask.bidirectional([length // 4] * 4)
        )

    reason = _triton_obstacle(device) if backend == "triton" else None
    if reason := reason or obstacle(backend, inputs(Mask.causal([0]), 1)[0]):
        yield Result(kernel, forward.removesuffix("/forward"), "unavailable", reason)
        return
    # On a GPU the check is long enough to reach the kernels that long inputs get.
    small = Mask.bidirectional([1100, 1100, 45]) if on_gpu and not decoder else mask_of(1250 if on_gpu else 84)
    case = Case(partial(_attend, small), inputs(small, 8 if on_gpu else 2))
    if (checked := _checked(kernel, forward, device, lambda: error_ratio(case, backend, "dense"))).status == "failed":
        yield checked
        return
    if backend == "triton" and not on_gpu:
        yield Result(kernel, forward.removesuffix("/forward"), "ok", "interpreted, so not timed", checked.error_ratio)
        return

    def calls(length: int) -> tuple[Callable[[], Any], Callable[[], Any]]:
        mask = mask_of(length)
        q, k, v = inputs(mask, (32 if decoder else 16) if on_gpu else 4)
        arguments = (q, k, v, mask._table, dim**-0.5, backend)
        out, lse = attention_forward(q, k, v, mask._table, dim**-0.5, "torch")
        return lambda: attention_forward(*arguments), lambda: attention_backward(*arguments, q, out, lse)

    def times(name: str, call: Callable[[], Any], new_shape: Callable[[], Any]) -> Result:
        steady = milliseconds(call, device)
        planning = max(0.0, _once(new_shape, device) - steady) if decoder else 0.0  # the tower's shapes repeat
        note = f"{planning:.0f} ms more for each new shape, of which 1/{_LAYERS} is counted" * (planning > steady)
        return Result(kernel, name, "ok", note, checked.error_ratio, steady + planning / _LAYERS)

    length = (16_384 if decoder else 7424) if on_gpu else 1024
    for name, *pair in zip((forward, backward), calls(length), calls(length + 4), strict=True):
        yield _guarded(kernel, name, device, partial(times, name, *pair))


def _attend(mask: Mask, backend: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if backend != "dense":
        return attention(q, k, v, mask, backend=backend)
    visible = torch.zeros(mask.tokens, mask.tokens, dtype=torch.bool, device=q.device)
    for k_start, k_stop, q_start, q_stop, causal in spans_of(mask).tolist():
        block = visible[q_start:q_stop, k_start:k_stop].fill_(True)
        block.copy_(block.tril() if causal else block)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q * q.shape[2] ** -0.5, k).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def _fused(dtype: torch.dtype, device: torch.device) -> Iterator[Result]:
    on_gpu, label = device.type == "cuda", str(dtype).removeprefix("torch.")
    for name, case in (fused_cases(7424, dtype, device) if on_gpu else fused_cases(5, dtype, device, 5000)).items():
        if reason := _triton_obstacle(device):
            yield Result(name, label, "unavailable", reason)
        elif (
            checked := _checked(name, label, device, partial(error_ratio, case, "triton"))
        ).status == "failed" or not on_gpu:
            yield checked
        else:
            ours, plain = (milliseconds(partial(case.run, backend), device) for backend in ("triton", "torch"))
            yield Result(name, label, "ok", "both directions", checked.error_ratio, ours, plain)


def _pack_frames(device: torch.device) -> Result:
    if library_for(device.type) is None:
        compiler = "nvcc" if device.type == "cuda" else "a C++ compiler"
        return Result("pack_frames", "bfloat16", "unavailable", f"PyTorch is in use; reinstall with {compiler} at hand")
    frames = torch.randint(256, (7, 3, 512, 928), dtype=torch.uint8, device=device)
    ours = partial(pack_frames.pack_frames, frames)
    plain = partial(pack_frames.reference, frames, torch.bfloat16, [0.5] * 3, [0.5] * 3)
    checked = _checked("pack_frames", "bfloat16", device, lambda: 1.0 if torch.equal(ours(), plain()) else torch.inf)
    if checked.status == "failed":
        return checked
    note = f"the native {'CUDA' if device.type == 'cuda' else 'CPU'} library is in use"
    return Result("pack_frames", "bfloat16", "ok", note, 1.0, milliseconds(ours, device), milliseconds(plain, device))


def _triton_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "needs a GPU, or TRITON_INTERPRET=1"
    return obstacle("triton", torch.empty(0, 1, 16))


def _checked(kernel: str, case: str, device: torch.device, measure: Callable[[], float]) -> Result:
    def judge() -> Result:
        if (ratio := measure()) > ALLOWED_ERROR_RATIO:
            return Result(kernel, case, "failed", f"its error is {ratio:.3g} times plain PyTorch's")
        return Result(kernel, case, "ok", error_ratio=ratio)

    return _guarded(kernel, case, device, judge)


def _guarded(kernel: str, case: str, device: torch.device, step: Callable[[], Result]) -> Result:
    try:
        return step()
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernel, so it must not be held against it
    except Exception as error:
        failure = Result(kernel, case, "failed", f"{type(error).__name__}: {str(error).strip()[:200]}")
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError as error:  # every later kernel would be blamed for it
        raise OSError(f"{kernel} crashed the device, so nothing was saved; do not use it ({failure.note})") from error
    return failure


def milliseconds(call: Callable[[], Any], device: torch.device) -> float:
    """The median of five calls, after one to warm up."""
    return median([_once(call, device) for _ in range(6)][1:])


def _once(call: Callable[[], Any], device: torch.device) -> float:
    return 1e3 * timed(call, device)[1]

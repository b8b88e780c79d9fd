"""The examination: each available kernel through its first-use check, and then against the clock."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch
from torch import Tensor

from vlkernels.doctor.cases import decode_case, fused_cases, random_tensor
from vlkernels.doctor.measure import timed
from vlkernels.layout.limits import BACKENDS
from vlkernels.layout.mask import Mask, spans_of
from vlkernels.layout.spans import visible_pairs
from vlkernels.native.libraries import library_for
from vlkernels.ops import pack_frames
from vlkernels.ops.attention.backend import Triple
from vlkernels.ops.attention.choice import Kernel, kernels_of, why_unsupported
from vlkernels.ops.attention.costs import ATOMIC, PRODUCTS
from vlkernels.ops.checks import Check, examining
from vlkernels.ops.dtypes import dtype_name
from vlkernels.ops.findings import Cost, Findings, case_name

_DECODER_HEADS = {128: (32, 8), 256: (16, 4)}  # by head size: Qwen3-VL-8B's and Qwen3.5-9B's, and their KV heads
_LEAST_PLAN_MS = 10.0  # a new shape that adds less is within the noise of a single timing


@dataclass(frozen=True)
class Result:
    kernel: str
    case: str
    status: str  # "ok", "failed" or "unavailable"
    note: str = ""
    error_ratio: float | None = None
    milliseconds: float | None = None
    reference_milliseconds: float | None = None
    cost: Cost | None = None
    raised: bool = False  # it failed because it could not run, which may be the machine's fault


def examine(device: torch.device) -> Iterator[Result]:
    """What a bf16 run needs comes first."""
    on_gpu = device.type == "cuda"
    dtypes = (torch.bfloat16, torch.float16) if on_gpu else (torch.float32,)
    with examining(device) as done:
        for dtype in dtypes:
            for dim, direction in product((128, 72, 256, 64) if on_gpu else (128, 72, 256), PRODUCTS):
                for name in (*BACKENDS, *[ATOMIC] * (direction == "backward")):
                    yield from _attention(name, direction, dtype, dim, device, done)
            if dtype == dtypes[0]:
                yield from _fused(dtype, device, done)
                yield from _pack_frames(device, done)


def conclude(results: list[Result], earlier: Findings) -> Findings:
    """What has not been examined yet, or could not run, stays as it was."""
    failed = {result.kernel for result in results if result.status == "failed" and not result.raised}
    examined = {result.kernel for result in results} - {result.kernel for result in results if result.raised}
    failed |= set(earlier.failed) - examined
    costs: dict[str, dict[str, Cost]] = {}
    for result in sorted(results, key=lambda result: result.milliseconds or 0):
        if result.cost and result.kernel not in failed:
            costs.setdefault(result.case, {})[result.kernel.removeprefix("attention/")] = result.cost
    fastest = {case: list(kernels) for case, kernels in costs.items()}
    return Findings(earlier.fastest | fastest, sorted(failed), earlier.costs | costs)


def _attention(
    name: str, direction: str, dtype: torch.dtype, dim: int, device: torch.device, done: list[Check]
) -> Iterator[Result]:
    """The decoders' head sizes are tried as they use them, and the others as the tower does."""
    on_gpu, decoder = device.type == "cuda", dim in _DECODER_HEADS
    heads = _DECODER_HEADS.get(dim, (16, 16)) if on_gpu else (2, 1)

    def inputs(tokens: int) -> Triple:
        q, k, v = (random_tensor(tokens, count, dim, dtype=dtype, device=device) for count in (*heads, heads[1]))
        return q, k, v

    qkv, case = inputs(2), case_name(dtype, dim, direction)
    if reason := why_unsupported(name, qkv[0]):
        yield Result(f"attention/{name}", case, "unavailable", reason)
        return
    # The rest of a split accumulates its output in the inputs' dtype, and a ring step in fp32.
    intos = [None, torch.float32, *[dtype] * (direction == "forward")] if decoder else [None]
    for kernel in kernels_of(name, qkv[0]):
        is_sound = all([kernel.passes(direction, qkv, into) for into in intos])  # noqa: C419, as each is to be shown
        if is_sound:
            break
    for result in _drained(done):  # a generation of flash-attn that fails leaves the back end to the next
        yield replace(result, status="unavailable", raised=False) if is_sound and result.status == "failed" else result
    if is_sound and (on_gpu or kernel.library is not None):  # the interpreter's time means nothing
        longest = 16_384 if on_gpu else 1024
        lengths = (longest, longest // 8, longest - 128)
        masks = [Mask.causal([n]) if decoder else Mask.bidirectional([n // 8] * 8) for n in lengths]
        yield _timed(kernel, direction, case, masks, inputs)


def _timed(kernel: Kernel, direction: str, case: str, masks: list[Mask], inputs: Callable[[int], Triple]) -> Result:
    """The rate and the cost of a call come from the first two masks, and the cost of a plan from the third."""

    def prepared(mask: Mask) -> tuple[Callable[[], Any], float, torch.device]:
        q, k, v = inputs(len(mask))
        table = spans_of(mask).tobytes(), q.shape[2] ** -0.5
        flops = 2.0 * PRODUCTS[direction] * visible_pairs(spans_of(mask)) * q.shape[1] * q.shape[2]
        if direction == "forward":
            return partial(kernel.backend.forward, q, k, v, *table), flops, q.device
        lse = q.new_full((q.shape[1], len(q)), 10.0, dtype=torch.float32)  # the time does not depend on the values
        return partial(kernel.backend.backward, q, q, k, v, q, lse, *table), flops, q.device

    (long, long_flops, device), (short, short_flops, _), (new_shape, _, _) = map(prepared, masks)
    long_ms, short_ms = milliseconds(long, device), milliseconds(short, device)
    plan_ms = _once(new_shape, device) - long_ms
    ms_per_flop = max(long_ms - short_ms, long_ms / 2) / (long_flops - short_flops)
    cost = Cost(
        1e-9 / ms_per_flop, max(0.0, short_ms - short_flops * ms_per_flop), plan_ms if plan_ms > _LEAST_PLAN_MS else 0.0
    )
    return Result(f"attention/{kernel.name}", case, "ok", milliseconds=long_ms, cost=cost)


def _fused(dtype: torch.dtype, device: torch.device, done: list[Check]) -> Iterator[Result]:
    on_gpu = device.type == "cuda"
    cases = fused_cases(7424, dtype, device) if on_gpu else fused_cases(5, dtype, device, 5000)
    wide = decode_case(*((7424, 16) if on_gpu else (20, 2)), dtype, device, _DECODER_HEADS[256], 256)
    for name, case, label in [*((name, case, "") for name, case in cases.items()), ("decode", wide, ", head size 256")]:
        if reason := why_unsupported("triton", torch.empty(0, 1, 16, device=device)):
            yield Result(name, dtype_name(dtype) + label, "unavailable", reason)
            continue
        case.run("triton")
        results = _drained(done)
        yield from results
        if on_gpu and all(result.status == "ok" for result in results):
            ours, plain = (milliseconds(partial(case.run, backend), device) for backend in ("triton", "torch"))
            yield Result(name, f"both directions, {dtype_name(dtype)}{label}", "ok", "", None, ours, plain)


def _pack_frames(device: torch.device, done: list[Check]) -> Iterator[Result]:
    if library_for(device.type) is None:
        compiler = "nvcc" if device.type == "cuda" else "a C++ compiler"
        yield Result("pack_frames", "bfloat16", "unavailable", f"PyTorch is in use; reinstall with {compiler} at hand")
        return
    frames: Tensor = torch.randint(256, (7, 3, 512, 928), dtype=torch.uint8, device=device)
    ours = milliseconds(partial(pack_frames.pack_frames, frames), device)
    (result,) = _drained(done)
    if result.status == "ok":
        plain = milliseconds(
            partial(pack_frames.naive.pack_frames, frames, torch.bfloat16, [0.5] * 3, [0.5] * 3), device
        )
        note = f"the native {'CUDA' if device.type == 'cuda' else 'CPU'} library is in use"
        result = replace(result, note=note, milliseconds=ours, reference_milliseconds=plain)
    yield result


def _drained(done: list[Check]) -> list[Result]:
    """The checks that have run since the last call."""
    results = []
    for check in done:
        status = "failed" if check.failure else "ok"
        results.append(
            Result(check.kernel, check.summary, status, check.failure, check.error_ratio, raised=check.raised)
        )
    done.clear()
    return results


def milliseconds(call: Callable[[], Any], device: torch.device) -> float:
    """The median of five calls, after one to warm up."""
    return median([_once(call, device) for _ in range(6)][1:])


def _once(call: Callable[[], Any], device: torch.device) -> float:
    return 1e3 * timed(call, device)[1]

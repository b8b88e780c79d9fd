"""A launch of every shipped kernel in each of its configurations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import vlkernels as vlk
from vlkernels.doctor.cases import decode_case, fused_cases
from vlkernels.layout.mask import spans_of
from vlkernels.ops.attention.backend import empty_softmax, zero_gradient
from vlkernels.ops.attention.choice import ATOMIC_HEAD_SIZES
from vlkernels.ops.attention.kernels.launchers import TritonBackend
from vlkernels.ops.attention.kernels.tiles import TUNED
from vlkernels.ops.rotary import norm_rotate, rotate, rotate_qkv
from vlkernels.ops.rows import RowMap, place_rows


@dataclass(frozen=True)
class Launch:
    op: str
    configuration: str
    tuned: bool
    run: Callable[[], Any]


def run_attention(dim: int, dtype: torch.dtype, ring: bool = False, tokens: int = 300) -> None:
    """Both directions, with the heads and strides of a tower, of Qwen3.5-9B's decoder or else of the 8B's."""
    if dim in (72, 80):
        q, k = torch.zeros(tokens, 32, dim, dtype=dtype).chunk(2, dim=1)
        v = torch.zeros(tokens, 3, 16, dim, dtype=dtype)[:, 2]
    else:
        q, k, v = (torch.zeros(tokens, heads, dim, dtype=dtype) for heads in ((16, 4, 4) if dim == 256 else (32, 8, 8)))
    spans = spans_of(vlk.Mask.causal([tokens])).tobytes()
    _, lse = TritonBackend().forward(q, k, v, spans, 1.0, empty_softmax(q) if ring else None)
    if ring:  # and the rest of a split
        TritonBackend().forward(q, k, v, spans, 1.0, empty_softmax(q, dtype))
    into = (zero_gradient(q), zero_gradient(k), zero_gradient(v)) if ring else None
    for atomic in (False, True) if dim in ATOMIC_HEAD_SIZES else (False,):
        TritonBackend(atomic).backward(q, q, k, v, q, lse, spans, 1.0, into)


def run_partial_rotary(heads: int) -> None:
    x, weight, table = (torch.zeros(shape, dtype=torch.bfloat16) for shape in ((32, heads, 256), (256,), (32, 64)))
    norm_rotate(x.requires_grad_(), weight, 1e-6, table, table, "triton", zero_centered=True).sum().backward()


def run_rotary_without_norm() -> None:
    """Qwen2.5-VL-7B's queries, and its tower's fused projection."""
    q, qkv = (
        torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((32, 28, 128), (32, 3, 16, 80))
    )
    decoder, tower = torch.zeros(32, 128, dtype=torch.bfloat16), torch.zeros(32, 80)
    sum(x.sum() for x in (rotate(q, decoder, decoder, "triton"), *rotate_qkv(qkv, tower, tower, "triton"))).backward()


def launches(architecture: int) -> Iterator[Launch]:
    """One for each entry of the tile tables, and each fused kernel at the 8B's widths."""
    for dim, dtype, ring in [
        *((dim, torch.bfloat16, False) for dim in (128, 72, 80, 64, 96, 256)),
        *((dim, torch.bfloat16, True) for dim in (128, 256)),
        (128, torch.float16, False),
        *((dim, torch.float32, False) for dim in (16, 128, 256)),
    ]:
        name = f"{str(dtype).removeprefix('torch.')}, head size {dim}" + ", accumulating" * ring
        tuned = (architecture, dim) in TUNED and dtype != torch.float32
        yield Launch("attention", name, tuned, partial(run_attention, dim, dtype, ring))

    cpu, tuned = torch.device("cpu"), architecture == 90
    for name, case in fused_cases(32, torch.bfloat16, cpu).items():
        yield Launch(name, "bfloat16", tuned, partial(case.run, "triton"))
    # The 30B-A3B has eight query heads to a KV head, Qwen2.5-7B seven, and the 2B two.
    for heads, dtype in (
        ((32, 4), torch.bfloat16),
        ((28, 4), torch.bfloat16),
        ((16, 8), torch.float16),
        ((32, 8), torch.float32),
    ):
        name = f"{str(dtype).removeprefix('torch.')}, {heads[0]} heads on {heads[1]}"
        case = decode_case(64, 2, dtype, cpu, heads)
        yield Launch("decode", name, tuned and dtype != torch.float32, partial(case.run, "triton"))
    for heads in ((16, 4), (16, 2), (24, 4)):  # Qwen3.5's 9B, 35B-A3B and 27B
        case = decode_case(64, 2, torch.bfloat16, cpu, heads, 256)
        yield Launch("decode", f"bfloat16, {heads[0]} heads of 256 on {heads[1]}", tuned, partial(case.run, "triton"))
    source, rows = torch.zeros(2, 4096, dtype=torch.bfloat16), RowMap(torch.arange(2).numpy(), 2, cpu)
    yield Launch("place_rows", "bfloat16, one source", tuned, partial(place_rows, source, rows, "triton"))
    yield Launch("place_rows", "bfloat16, two maps", tuned, partial(place_rows, source, rows, "triton", source, rows))
    yield Launch("norm_rotary", "bfloat16, 64 of 256 channels turn", tuned, partial(run_partial_rotary, 16))
    yield Launch("rotary", "bfloat16, heads of 128 and of 80 without a norm", tuned, run_rotary_without_norm)

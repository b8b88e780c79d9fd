"""Attention by mask, length and implementation."""

from functools import partial

import pytest
import torch

import vlkernels as vlk
from benchmarks.peers import IMPLEMENTATIONS, Shape
from benchmarks.results import DEVICE
from vlkernels.layout.mask import spans_of
from vlkernels.layout.spans import visible_pairs

SHAPES = {
    "causal": {"smoke": Shape("causal", 200), "cpu": Shape("causal", 8000), "gpu": Shape("causal", 8000)},
    "longer": {"smoke": None, "cpu": None, "gpu": Shape("causal", 24_000)},
    "longest": {"smoke": None, "cpu": None, "gpu": Shape("causal", 64_000)},
    "tower": {
        "smoke": Shape("bidirectional", 128, 2),
        "cpu": Shape("bidirectional", 1856, 4),
        "gpu": Shape("bidirectional", 1856, 4),
    },
    "group": {
        "smoke": Shape("shared_prefix", 200, 4, 14),
        "cpu": Shape("shared_prefix", 4800, 16, 14),
        "gpu": Shape("shared_prefix", 42_610, 16, 124),
    },
}


@pytest.mark.parametrize("direction", ["forward", "both directions"])
@pytest.mark.parametrize("shapes", SHAPES)
def test_attention(shapes, direction, compare, sized):
    if (shape := sized(**SHAPES[shapes])) is None:
        pytest.skip("a size for GPUs")
    tower, backward, mask = shape.kind == "bidirectional", direction != "forward", shape.mask
    heads, dim = sized(smoke=4, cpu=4, gpu=16 if tower else 32), 72 if tower else 128
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    q, k, v = inputs = [
        torch.randn(len(mask), count, dim, dtype=dtype, device=DEVICE, requires_grad=backward)
        for count in (heads, *[heads if tower else heads // 4] * 2)
    ]

    def prepare(implementation):
        attend, dout = implementation(shape, q, k), torch.randn_like(q)
        torch.testing.assert_close(attend(q, k, v), vlk.attention(q, k, v, mask, backend="torch"), atol=0.02, rtol=0.02)
        return lambda: torch.autograd.grad(attend(q, k, v), inputs, dout) if backward else attend(q, k, v)

    flops = (14 if backward else 4) * visible_pairs(spans_of(mask)) * heads * dim
    entries = {name: partial(prepare, implementation) for name, implementation in IMPLEMENTATIONS.items()}
    baseline = "PrefixGrouper" if shape.kind == "shared_prefix" else "SDPA flash"
    case = f"attention, {shape.kind}, {len(mask):,} tokens, {direction}"
    compare(case, entries, baseline, rounds=sized(smoke=1, cpu=11, gpu=7), flops=flops)

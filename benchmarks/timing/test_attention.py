"""Attention by mask, length and implementation."""

from functools import partial

import pytest
import torch

import vlkernels as vlk
from benchmarks.timing.peers import IMPLEMENTATIONS, Shape
from benchmarks.timing.results import DEVICE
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
    "short prompt": {"smoke": None, "cpu": None, "gpu": Shape("shared_prefix", 7608, 16, 24)},
    "long prompt": {"smoke": None, "cpu": None, "gpu": Shape("shared_prefix", 62_000, 16, 124)},
    "group": {
        "smoke": Shape("shared_prefix", 200, 4, 14),
        "cpu": Shape("shared_prefix", 4800, 16, 14),
        "gpu": Shape("shared_prefix", 42_610, 16, 124),
    },
    # Qwen3.5-9B's 16 heads of 256
    "wide causal": {"smoke": None, "cpu": None, "gpu": Shape("causal", 24_000)},
    "wide prompt": {
        "smoke": Shape("shared_prefix", 200, 4, 14),
        "cpu": None,
        "gpu": Shape("shared_prefix", 42_610, 16, 124),
    },
}


# FlexAttention compiles for each shape, so it can be left for last.
PEERS = {
    "kernels": [name for name in IMPLEMENTATIONS if name != "FlexAttention"],
    "flex": ["vlkernels auto", "FlexAttention"],
}


@pytest.mark.parametrize("peers", PEERS)
@pytest.mark.parametrize("direction", ["forward", "both directions"])
@pytest.mark.parametrize("shapes", SHAPES)
def test_attention(shapes, direction, peers, compare, sized):
    if (shape := sized(**SHAPES[shapes])) is None:
        pytest.skip("a size for GPUs")
    tower, backward, mask = shape.kind == "bidirectional", direction != "forward", shape.mask
    wide, is_smoke = shapes.startswith("wide"), sized(smoke=True, cpu=False, gpu=False)
    heads, dim = sized(smoke=4, cpu=4, gpu=16 if tower or wide else 32), 72 if tower else 256 if wide else 128
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    q, k, v = inputs = [
        torch.randn(len(mask), count, dim, dtype=dtype, device=DEVICE, requires_grad=backward)
        for count in (heads, *[heads if tower else heads // 4] * 2)
    ]

    def prepare(implementation):
        attend = implementation(shape, q, k)
        out = attend(q, k, v).detach()
        expected = vlk.attention(q, k, v, mask, backend="torch")[: len(out)]
        torch.testing.assert_close(out, expected, atol=0.02, rtol=0.02)
        if backward and is_smoke:  # at a GPU's sizes the reference's backward would take the stage's time
            got, wanted = (torch.autograd.grad(result, inputs, out) for result in (attend(q, k, v), expected))
            torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
        return lambda: torch.autograd.grad(attend(q, k, v), inputs, out) if backward else attend(q, k, v)

    flops = (14 if backward else 4) * visible_pairs(spans_of(mask)) * heads * dim
    entries = {name: partial(prepare, IMPLEMENTATIONS[name]) for name in PEERS[peers]}
    is_group = shape.kind == "shared_prefix"
    baseline = sized(smoke="stock SDPA", cpu="PrefixGrouper" if is_group else "SDPA flash", gpu="stock SDPA")
    case = f"attention, {shape.kind}, {len(mask):,} tokens, {'head size 256, ' * wide}{direction}"
    rounds, scales = sized(smoke=1, cpu=11, gpu=7), {"stock SDPA": shape.count} if is_group else {}
    compare(case, entries, "FlexAttention" if peers == "flex" else baseline, rounds, scales, flops=flops)

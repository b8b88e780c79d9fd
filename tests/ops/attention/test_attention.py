"""Attention against a dense float64 softmax, on every back end."""

import pytest
import torch
from hypothesis import given, settings

import vlkernels as vlk
from tests.support.attention import (
    DEVICE,
    Case,
    assert_all_close,
    cases,
    dense_results,
    our_results,
    random_inputs,
)

pytestmark = pytest.mark.parametrize("backend", ["torch", "triton"])

CASES = [
    Case("causal", [7, 0, 270, 1]),
    Case("bidirectional", [140, 140, 0, 3]),
    Case("shared_prefix", [(263, [131, 0, 1, 9, 9]), (5, []), (0, [4, 2])]),
]
GROUP = Case("shared_prefix", [(70, [9, 40, 5]), (11, [3])])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.kind)
def test_fp32_matches_float64(case, backend):
    inputs = random_inputs(len(case.mask))
    assert_all_close(our_results(case, inputs, backend=backend), dense_results(case, inputs))


@settings(max_examples=15)
@given(case=cases(longest=100))
def test_random_masks(case, backend):
    inputs = random_inputs(len(case.mask), heads=2, kv_heads=1, dim=16)
    assert_all_close(our_results(case, inputs, backend=backend), dense_results(case, inputs))


@pytest.mark.parametrize("dim", [16, 20, 33, 64, 72, 96, 128, 200, 256])
def test_head_sizes(dim, backend):
    case = Case("shared_prefix", [(70, [9, 3])])
    inputs = random_inputs(len(case.mask), heads=2, kv_heads=1, dim=dim)
    assert_all_close(our_results(case, inputs, backend=backend), dense_results(case, inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("case", "kv_heads", "dim"), [(CASES[0], 1, 64), (CASES[1], 3, 72), (CASES[2], 1, 128), (GROUP, 1, 256)]
)
def test_low_precision_is_within_twice_pytorchs_error(case, kv_heads, dim, dtype, backend):
    inputs = random_inputs(len(case.mask), heads=3, kv_heads=kv_heads, dim=dim, dtype=dtype)
    results = (
        our_results(case, inputs, backend=backend),
        dense_results(case, inputs, dtype),
        dense_results(case, inputs),
    )
    for ours, plain, exact in zip(*results, strict=True):
        assert ours.dtype == dtype
        assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max()


@pytest.mark.parametrize("scale", [0.4, 0.0, -0.2])
def test_scale(scale, backend):
    inputs = random_inputs(len(GROUP.mask), heads=2, dim=16)
    assert_all_close(
        our_results(GROUP, inputs, scale=scale, backend=backend), dense_results(GROUP, inputs, scale=scale)
    )


VIEWS = {
    "fused": lambda x: torch.stack([x, x, x], dim=1)[:, 1],
    "heads first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "dim first": lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "every other column": lambda x: x.repeat_interleave(2, dim=2)[..., ::2],
    "misaligned": lambda x: torch.nn.functional.pad(x, (1, 2))[..., 1:-2],
    "one head expanded": lambda x: x[:, :1].expand_as(x),
    "one token expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_views(view, backend):
    inputs = [VIEWS[view](x / 2) for x in random_inputs(len(GROUP.mask), heads=2, dim=16)]
    assert not inputs[0].is_contiguous()
    assert_all_close(our_results(GROUP, inputs, backend=backend), dense_results(GROUP, inputs))


@pytest.mark.parametrize("stride", [2**23 - 8, 2**25])
def test_offsets_past_int32(stride, backend):
    """As with a fused QKV view of a long pack. The pages between the rows are never touched."""
    tokens = 2**31 // stride + 20
    case = Case("causal", [tokens - 30, 30])
    *qkv, dout = random_inputs(tokens, heads=1, kv_heads=1, dim=16, dtype=torch.float16)
    storage = torch.empty(tokens * stride, dtype=torch.float16, device=DEVICE)
    views = [storage.as_strided(x.shape, (stride, 16, 1), 16 * i).copy_(x) for i, x in enumerate(qkv)]
    assert_all_close(our_results(case, [*views, dout], backend=backend), dense_results(case, [*qkv, dout]), 1e-2)


@pytest.mark.parametrize(("dim", "dtype"), [(16, torch.float32), (128, torch.float16)])  # by pointers, and by TMA
def test_nan_in_a_completion_stays_there(dim, dtype, backend):
    case = Case("shared_prefix", [(170, [9, 40, 5]), (11, [3])])
    clean = random_inputs(len(case.mask), heads=2, dim=dim, dtype=dtype)
    poisoned = [x.clone() for x in clean]
    for x in poisoned:
        x[179:219] = torch.nan
    expected, actual = (our_results(case, inputs, backend=backend) for inputs in (clean, poisoned))
    siblings = [*range(170, 179), *range(219, len(case.mask))]
    assert actual[0][179:219].isnan().all()
    assert torch.equal(actual[0][:170], expected[0][:170])
    for got, want in zip(actual, expected, strict=True):
        torch.testing.assert_close(got[siblings], want[siblings], atol=0 if DEVICE == "cpu" else 1e-3, rtol=0)


def test_large_scores_stay_finite(backend):
    q, k, v, dout = random_inputs(len(GROUP.mask), heads=2, dim=16)
    inputs = [q - 30, k + 30, v, dout]  # every score is near -3,600
    actual, expected = our_results(GROUP, inputs, backend=backend), dense_results(GROUP, inputs)
    for got, want in zip(actual, expected, strict=True):
        assert (got - want).abs().max() < 5e-3 * want.abs().max()


def test_autocast_casts_as_sdpa_does(backend):
    q, k, v, _ = random_inputs(len(GROUP.mask), heads=2, dim=16)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = vlk.attention(q, k, v.bfloat16(), GROUP.mask, backend=backend)
    assert torch.equal(out, vlk.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), GROUP.mask, backend=backend))

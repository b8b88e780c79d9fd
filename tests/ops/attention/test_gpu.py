"""What only a GPU can show: the library back ends, races, and copies that overlap the compute."""

from functools import partial

import pytest
import torch

import vlkernels as vlk
from tests.support.attention import (
    DEVICE,
    Case,
    dense_attention,
    dense_results,
    our_results,
    random_inputs,
    with_gradients,
)
from vlkernels.layout.transfers import upload
from vlkernels.ops.attention.choice import why_unsupported

on_gpu = pytest.mark.gpu


def dense_in_chunks(lengths, q, k, v, dout, dtype):
    """As `dense_results` of a prompt and its completions, a few queries at a time."""
    segment = torch.repeat_interleave(torch.tensor(lengths, device=DEVICE))
    place, chunks = torch.arange(len(q), device=DEVICE), []
    for rows in place.split(1024):
        visible = (place <= rows[:, None]) & ((segment == 0) | (segment == segment[rows, None]))
        inputs = (x.to(dtype) for x in (q[rows], k, v, dout[rows]))
        chunks.append(with_gradients(partial(dense_attention, visible=visible), *inputs))
    out, dq, dk, dv = zip(*chunks, strict=True)
    return torch.cat(out), torch.cat(dq), *(sum(part.double() for part in parts).to(dtype) for parts in (dk, dv))


@pytest.mark.parametrize("backend", ["auto", pytest.param("triton", marks=on_gpu)])
def test_the_reference_group_against_float64(backend):
    """The last KV head and its query heads. Without a GPU the sizes are small."""
    prompt, completions, kv_heads = (42_610, [124] * 16, 8) if DEVICE == "cuda" else (1100, [12] * 3, 2)
    case = Case("shared_prefix", [(prompt, completions)])
    q, k, v, dout = inputs = random_inputs(len(case.mask), 4 * kv_heads, kv_heads, 128, torch.bfloat16)
    last = q[:, -4:], k[:, -1:], v[:, -1:], dout[:, -4:]
    references = (dense_in_chunks([prompt, *completions], *last, dtype) for dtype in (torch.bfloat16, torch.float64))
    for ours, plain, exact in zip(our_results(case, inputs, backend=backend), *references, strict=True):
        assert (ours[:, -exact.shape[1] :] - exact).abs().max() <= 2 * (plain - exact).abs().max()
        assert (ours[:, -exact.shape[1] :] - exact).norm() <= 2 * (plain - exact).norm()


@on_gpu
@pytest.mark.parametrize("backend", ["triton", "torch", "cudnn", "flash"])
@pytest.mark.parametrize(
    ("case", "kv_heads", "dim"),
    [
        (Case("shared_prefix", [(3001, [124] * 4 + [1, 37])]), 2, 128),
        (Case("bidirectional", [1856, 1856, 4]), 8, 72),
        (Case("shared_prefix", [(3001, [124] * 4 + [1, 37])]), 2, 256),
    ],
)
def test_long_packs_in_bfloat16(case, kv_heads, dim, backend):
    inputs = random_inputs(len(case.mask), 8, kv_heads, dim, torch.bfloat16)
    if reason := why_unsupported(backend, inputs[0]):
        pytest.skip(reason)
    results = (
        our_results(case, inputs, backend=backend),
        dense_results(case, inputs, torch.bfloat16),
        dense_results(case, inputs),
    )
    for ours, plain, exact in zip(*results, strict=True):
        assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max()


@on_gpu
@pytest.mark.parametrize("sizes", [(32, 8, 128), (16, 4, 256)])
def test_the_reference_group_repeats_bit_for_bit(sizes):
    case = Case("shared_prefix", [(42_610, [124] * 16)])
    inputs = random_inputs(len(case.mask), *sizes, torch.bfloat16)
    first = our_results(case, inputs, backend="triton")
    for _ in range(5):
        assert all(map(torch.equal, first, our_results(case, inputs, backend="triton")))


@on_gpu
def test_a_fused_view_past_two_to_the_31_elements():
    qkv = torch.randn(630_000, 3, 16, 72, dtype=torch.bfloat16, device="cuda")
    out = vlk.attention(*qkv.unbind(1), vlk.Mask.bidirectional([1000] * 630), backend="triton")
    assert torch.equal(
        out[-1000:], vlk.attention(*qkv[-1000:].unbind(1), vlk.Mask.bidirectional([1000]), backend="triton")
    )


@on_gpu
def test_uploads_are_ordered_with_the_compute():
    busy, sums = torch.randn(4096, 4096, device="cuda"), []
    for value in range(30):
        moved = upload(torch.full((2**22,), value, dtype=torch.uint8), busy.device)
        busy @ busy
        sums.append(moved.sum())
    assert torch.stack(sums).tolist() == [value * 2**22 for value in range(30)]

"""What only a GPU can show: the library back ends, races, and copies that overlap the compute."""

import pytest
import torch

import vlkernels as vlk
from tests.support.attention import Case, dense_results, our_results, random_inputs
from vlkernels.host_data import upload
from vlkernels.ops.choice import obstacle

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["triton", "torch", "cudnn", "flash"])
@pytest.mark.parametrize(
    ("case", "kv_heads", "dim"),
    [(Case("shared_prefix", [(3001, [124] * 4 + [1, 37])]), 2, 128), (Case("bidirectional", [1856, 1856, 4]), 8, 72)],
)
def test_long_packs_in_bfloat16(case, kv_heads, dim, backend):
    inputs = random_inputs(len(case.mask), 8, kv_heads, dim, torch.bfloat16)
    if reason := obstacle(backend, inputs[0]):
        pytest.skip(reason)
    results = (
        our_results(case, inputs, backend=backend),
        dense_results(case, inputs, torch.bfloat16),
        dense_results(case, inputs),
    )
    for ours, plain, exact in zip(*results, strict=True):
        assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max()


def test_the_reference_group_repeats_bit_for_bit():
    case = Case("shared_prefix", [(42_610, [124] * 16)])
    inputs = random_inputs(len(case.mask), 32, 8, 128, torch.bfloat16)
    first = our_results(case, inputs, backend="triton")
    for _ in range(5):
        assert all(map(torch.equal, first, our_results(case, inputs, backend="triton")))


def test_a_fused_view_past_two_to_the_31_elements():
    qkv = torch.randn(630_000, 3, 16, 72, dtype=torch.bfloat16, device="cuda")
    out = vlk.attention(*qkv.unbind(1), vlk.Mask.bidirectional([1000] * 630), backend="triton")
    assert torch.equal(
        out[-1000:], vlk.attention(*qkv[-1000:].unbind(1), vlk.Mask.bidirectional([1000]), backend="triton")
    )


def test_uploads_are_ordered_with_the_compute():
    busy, sums = torch.randn(4096, 4096, device="cuda"), []
    for value in range(30):
        moved = upload(torch.full((2**22,), value, dtype=torch.uint8), busy.device)
        busy @ busy
        sums.append(moved.sum())
    assert torch.stack(sums).tolist() == [value * 2**22 for value in range(30)]

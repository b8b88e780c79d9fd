"""The five-product backward against a dense float64 softmax."""

import pytest
import torch
from hypothesis import given, settings

from tests.support.attention import DEVICE, Case, assert_all_close, cases, dense_results, random_inputs
from vlkernels.layout.mask import spans_of
from vlkernels.ops.attention.kernels.launchers import TritonBackend

GROUP = Case("shared_prefix", [(150, [40, 0, 1]), (5, [])])


def atomic_results(case, inputs, backend=None):
    (q, k, v, dout), table = inputs, (spans_of(case.mask).tobytes(), inputs[0].shape[2] ** -0.5)
    out, lse = TritonBackend().forward(q, k, v, *table)
    return [out, *(backend or TritonBackend(atomic=True)).backward(dout, q, k, v, out, lse, *table)]


@settings(max_examples=8)
@given(cases(longest=100))
def test_random_masks(case):
    inputs = random_inputs(len(case.mask), heads=2, kv_heads=1, dim=20)
    assert_all_close(atomic_results(case, inputs), dense_results(case, inputs))


@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (72, torch.bfloat16), (200, torch.float16)])
def test_low_precision_is_within_twice_pytorchs_error(dim, dtype):
    inputs = random_inputs(len(GROUP.mask), heads=2, kv_heads=1, dim=dim, dtype=dtype)
    results = atomic_results(GROUP, inputs), dense_results(GROUP, inputs, dtype), dense_results(GROUP, inputs)
    for ours, plain, exact in zip(*results, strict=True):
        assert ours.dtype == dtype
        assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max()


@pytest.mark.parametrize("dim", [16, 20])
def test_the_keys_past_a_tiles_end_add_nothing_when_all_scores_are_far_below_zero(dim):
    q, k, v, dout = random_inputs(len(GROUP.mask), heads=1, kv_heads=1, dim=dim)
    inputs = [q - 7, k + 7, v, dout]  # every score is near -200, and exp(200) overflows
    for got, want in zip(atomic_results(GROUP, inputs), dense_results(GROUP, inputs), strict=True):
        assert (got - want).abs().max() < 5e-3 * want.abs().max()


@pytest.mark.skipif(DEVICE == "cuda", reason="counts in the interpreter")
def test_it_takes_five_products_where_the_other_takes_seven():
    from tests.support.interpreter import counts

    case, products = Case("bidirectional", [128]), []
    for atomic in (True, False):
        counts.clear()
        atomic_results(case, random_inputs(128, 1, 1, 128, torch.float16), TritonBackend(atomic))
        products.append(counts["flops"] / (2 * 128**3) - 2)
    assert products == [5, 7]

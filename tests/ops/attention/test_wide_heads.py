"""Head size 256, where dK and dV have a launch each and sums are added by atomics."""

import pytest
import torch

from tests.support.attention import Case, dense_results, random_inputs
from vlkernels.layout.mask import spans_of
from vlkernels.ops.attention.backend import empty_softmax
from vlkernels.ops.attention.choice import attention_backend
from vlkernels.ops.attention.kernels import launchers
from vlkernels.ops.attention.kernels.launchers import TritonBackend

GROUP = Case("shared_prefix", [(150, [40, 0, 1]), (5, [])])


def test_it_accumulates_as_a_ring_step_does():
    inputs = q, k, v, dout = random_inputs(len(GROUP.mask), heads=2, kv_heads=1, dim=256, dtype=torch.bfloat16)
    table, totals = (spans_of(GROUP.mask).tobytes(), 256**-0.5), [torch.ones_like(x).float() for x in (q, k, v)]
    out, lse = TritonBackend().forward(q, k, v, *table, empty_softmax(q, q.dtype))
    TritonBackend().backward(dout, q, k, v, out, lse, *table, tuple(totals))
    references = dense_results(GROUP, inputs, q.dtype), dense_results(GROUP, inputs)
    for ours, plain, exact in zip([out, *(total - 1 for total in totals)], *references, strict=True):
        assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max()


@pytest.mark.usefixtures("first_use")
def test_the_first_use_check_passes_and_catches_a_missing_launch(monkeypatch):
    q, k, v, _ = random_inputs(2, heads=1, kv_heads=1, dim=256, dtype=torch.float16)
    spans = spans_of(Case("causal", [2]).mask).tobytes()
    assert attention_backend("triton", "backward", (q, k, v), spans, False) == TritonBackend()
    launch = launchers._launch_over_keys
    monkeypatch.setattr(launchers, "_launch_over_keys", lambda *a, **k: k["dk_ptr"] is None or launch(*a, **k))
    with pytest.warns(UserWarning, match="head size 256, into float32"):
        assert attention_backend("triton", "backward", (q, k, v), spans, True) != TritonBackend()

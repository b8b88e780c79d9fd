"""Attention as an op: compilation, fake tensors, counts and bad input."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import vlkernels as vlk
from tests.support.attention import Case, assert_all_close, dense_results, our_results, random_inputs, with_gradients
from tests.support.processes import run_python
from vlkernels.layout.mask import spans_of
from vlkernels.ops.attention import library_cudnn, library_torch
from vlkernels.ops.attention.backend import empty_softmax
from vlkernels.ops.attention.registered import attention_forward, attention_forward_into
from vlkernels.ops.attention.sliced import SlicedBackend

GROUP = Case("shared_prefix", [(20, [3, 6])])


def test_registered_op_passes_opcheck():
    q, k, v, _ = (x.requires_grad_() for x in random_inputs(29))
    results = torch.library.opcheck(attention_forward, (q, k, v, GROUP.mask._table, 0.2, "torch"))
    assert set(results.values()) == {"SUCCESS"}


def test_fullgraph_compiles_once_for_all_lengths():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(vlk.attention, fullgraph=True, dynamic=True, backend=counter)
    for case in (GROUP, Case("causal", [9, 30, 4, 2]), Case("bidirectional", [17, 40])):
        inputs = random_inputs(len(case.mask))
        actual = with_gradients(lambda *qkv, mask=case.mask: compiled(*qkv, mask), *inputs)
        assert_all_close(actual, dense_results(case, inputs))
    assert counter.frame_count == 1


def test_a_mask_can_be_built_in_a_compiled_function():
    compiled = torch.compile(
        lambda *qkv: vlk.attention(*qkv, vlk.Mask.shared_prefix([(20, [3, 6])])), fullgraph=True, backend="aot_eager"
    )
    inputs = random_inputs(29)
    assert_all_close(with_gradients(compiled, *inputs), dense_results(GROUP, inputs))


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_fake_tensors_with_a_mask_from_either_side(backend):
    outside = GROUP.mask
    with FakeTensorMode():
        for mask in (outside, GROUP.mask):
            q, k = torch.empty(29, 4, 16), torch.empty(29, 2, 16)
            results = with_gradients(lambda *qkv, m=mask: vlk.attention(*qkv, m, backend=backend), q, k, k, q)
            assert [x.shape for x in results] == [q.shape, q.shape, k.shape, k.shape]


@pytest.mark.parametrize(
    ("library", "dtype"),
    [(library_torch, torch.bfloat16), (library_torch, torch.float32), (library_cudnn, torch.float16)],
)
@pytest.mark.parametrize("dim", [20, 128])
def test_pytorchs_cuda_kernels_accept_our_calls(library, dtype, dim, monkeypatch):
    """Signatures and shapes only: the CUDA branch runs on PyTorch's meta kernels."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    q, k, v, dout = random_inputs(29, dim=dim, dtype=dtype, device="meta")
    spans, backend = spans_of(GROUP.mask).tobytes(), SlicedBackend(library, merge_on="torch")
    out, lse = backend.forward(q, k, v, spans, 0.1)
    grads = backend.backward(dout, q, k, v, out, lse, spans, 0.1)
    assert [(x.shape, x.dtype) for x in (out, *grads)] == [(x.shape, dtype) for x in (q, q, k, v)]


def test_flop_counter_sees_visible_pairs():
    with FlopCounterMode(display=False) as counter:
        our_results(GROUP, random_inputs(29, device="meta"))
    assert counter.get_total_flops() == 14 * int(GROUP.visible.sum()) * 4 * 32


def test_mask_from_inference_mode_serves_training():
    with torch.inference_mode():
        mask = GROUP.mask
    inputs = random_inputs(29)
    assert_all_close(with_gradients(lambda *qkv: vlk.attention(*qkv, mask), *inputs), dense_results(GROUP, inputs))


def test_triton_repeats_bit_for_bit():
    case = Case("shared_prefix", [(150, [30, 6])])
    inputs = random_inputs(186, heads=2, kv_heads=1, dtype=torch.bfloat16)
    first, second = (our_results(case, inputs, backend="triton") for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_unpatched_interpreter_runs_fp32_and_refuses_bfloat16():
    output = run_python(
        """
        import torch, vlkernels as vlk
        q, mask = torch.randn(40, 2, 16, requires_grad=True), vlk.Mask.shared_prefix([(30, [4, 6])])
        grads = [torch.autograd.grad(vlk.attention(q, q, q, mask, backend=b).sum(), q) for b in ("triton", "torch")]
        torch.testing.assert_close(*grads)
        try:
            vlk.attention(*[q.bfloat16()] * 3, mask, backend="triton")
        except ValueError as error:
            print(error)
        """,
        TRITON_INTERPRET="1",
    )
    assert "bfloat16 wrongly" in output


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cpu_adds_to_an_fp32_softmax_without_rounding_to_16_bits(dtype):
    inputs = random_inputs(len(GROUP.mask), dtype=dtype, device="cpu")
    out, lse = empty_softmax(inputs[0])
    attention_forward_into(*inputs[:3], torch.tensor(spans_of(GROUP.mask)), 0.25, "torch", out, lse)
    torch.testing.assert_close(out.double(), dense_results(GROUP, inputs, scale=0.25)[0], atol=2e-5, rtol=0)


def test_import_is_light_and_triton_names_what_it_needs():
    output = run_python(
        """
        import sys, torch, vlkernels as vlk
        assert not {"transformers", "peft", "av", "vlkernels.ops.launching"} & set(sys.modules)
        assert not torch.cuda.is_initialized()
        try:
            vlk.attention(*[torch.zeros(3, 1, 16)] * 3, vlk.Mask.causal([3]), backend="triton")
        except ValueError as error:
            print(error)
        """
    )
    assert "TRITON_INTERPRET=1" in output


def _call(q=(5, 4, 16), k=(5, 2, 16), v=None, mask=None, **options):
    tensors = [torch.zeros(x) if isinstance(x, tuple) else x for x in (q, k, k if v is None else v)]
    return vlk.attention(*tensors, vlk.Mask.causal([5]) if mask is None else mask, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mask": vlk.Mask.causal([6])}, ValueError, "covers 6 tokens.*have 5"),
        ({"mask": torch.ones(5, 5)}, TypeError, "Mask.causal"),
        ({"k": (5, 3, 16)}, ValueError, "4 query heads.*3 key-value"),
        ({"k": (4, 2, 16)}, ValueError, r"\(4, 2, 16\)"),
        ({"q": (1, 5, 4, 16)}, ValueError, r"\[tokens, heads, dim\]"),
        ({"q": [1.0]}, TypeError, "must be a tensor"),
        ({"v": torch.zeros(5, 2, 16).half()}, TypeError, "float16.*one dtype"),
        ({"v": torch.zeros(5, 2, 16, device="meta")}, ValueError, "meta.*one device"),
        ({"q": torch.zeros(5, 2, 16).int(), "k": torch.zeros(5, 2, 16).int()}, TypeError, "int32"),
        ({"q": (5, 2, 264), "k": (5, 2, 264)}, ValueError, "256, got 264"),
        ({"q": (5, 2, 8), "k": (5, 2, 8), "backend": "triton"}, ValueError, "16 to 256, got 8"),
        ({"backend": "fast"}, ValueError, "'triton'.*'fast'"),
        ({"scale": float("nan")}, ValueError, "finite"),
    ],
)
def test_bad_attention_input(arguments, error, message):
    with pytest.raises(error, match=message):
        _call(**arguments)


@pytest.mark.parametrize(
    ("kind", "spec", "error", "message"),
    [
        ("causal", [3, -1], ValueError, r"lengths\[1\] must be at least 0, got -1"),
        ("causal", [2.5], TypeError, "integer, got 2.5"),
        ("causal", 7, TypeError, "brackets"),
        ("bidirectional", [10**30], ValueError, "limit of 16,777,216"),
        ("shared_prefix", [(-4, [1])], ValueError, "prompt length of group 0"),
        ("shared_prefix", [(4, [1, -2])], ValueError, r"completion lengths\[1\]"),
        ("shared_prefix", (4, [1]), TypeError, "must be a pair"),
    ],
)
def test_bad_mask_input(kind, spec, error, message):
    with pytest.raises(error, match=message):
        getattr(vlk.Mask, kind)(spec)


@pytest.mark.parametrize(
    "lengths", [torch.tensor([3, 4]), np.array([3, 4]), (np.int32(3), torch.tensor(4)), range(3, 5)]
)
def test_lengths_in_other_containers(lengths):
    assert np.array_equal(spans_of(vlk.Mask.causal(lengths)), spans_of(vlk.Mask.causal([3, 4])))

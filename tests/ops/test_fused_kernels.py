"""The fused Triton kernels against PyTorch in float64, alone and inside the model."""

import pytest
import torch
from torch.nn.functional import rms_norm

import vlkernels as vlk
from instruments.counts import attention_flops_issued, block_bytes
from tests.support.attention import DEVICE, Case, assert_all_close, dense_results, random_inputs
from tests.support.models import assert_bfloat16_within_twice_stocks_error, completions, new_model, prompt, video
from vlkernels.doctor.cases import fused_cases
from vlkernels.layout.mask import spans_of
from vlkernels.ops.add_layer_norm import layer_norm
from vlkernels.ops.attention import library_torch
from vlkernels.ops.attention.backend import empty_softmax
from vlkernels.ops.attention.sliced import SlicedBackend
from vlkernels.ops.checks import error_ratio
from vlkernels.ops.logprob import token_logprobs
from vlkernels.ops.rotary import norm_rotate
from vlkernels.ops.rotary.naive import rotate
from vlkernels.ops.step_lora import StackedAdapters, step_updates

KERNELS = [
    "add_layer_norm",
    "rotary",
    "gelu",
    "rms_norm",
    "swiglu",
    "norm_rotary",
    "logprob",
    "place_rows",
    "merge",
    "step_lora",
    "decode",
]


def case_for(kernel, dtype, tokens=19):
    cases = fused_cases(tokens, dtype, torch.device(DEVICE), vocabulary=9000)
    assert list(cases) == KERNELS
    return cases[kernel]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernel", KERNELS)
def test_within_twice_pytorchs_error_in_both_directions(kernel, dtype):
    case = case_for(kernel, dtype)
    assert error_ratio(case.run("triton"), case.run("torch"), case.run("torch", torch.float64)) <= 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_form_that_replaces_a_failed_kernel_is_as_exact(kernel, dtype, monkeypatch):
    case = case_for(kernel, dtype)
    expected = case.run("triton")
    monkeypatch.setattr("vlkernels.ops.checks.passes", lambda *_: False)
    replaced = case.run("triton")
    assert [(x.dtype, x.stride()) for x in replaced] == [(x.dtype, x.stride()) for x in expected]
    assert error_ratio(replaced, case.run("torch"), case.run("torch", torch.float64)) <= 2


@pytest.mark.parametrize("kernel", KERNELS[:-3])
def test_fullgraph_and_repeats_give_the_same_bits(kernel):
    case = case_for(kernel, torch.float32, tokens=3)
    compiled = type(case)(torch.compile(case.function, fullgraph=True, backend="aot_eager"), case.inputs)
    assert all(map(torch.equal, compiled.run("triton"), case.run("triton")))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_step_lora_with_four_adapters_of_ragged_ranks_and_widths(backend):
    x = torch.randn(17, 70, device=DEVICE)
    sizes = [(3, 130, 0.5), (40, 7, 2.0), (1, 64, 1.0), (16, 65, 3.0)]
    adapters = [(x.new_empty(r, 70).normal_(), x.new_empty(n, r).normal_(), scale) for r, n, scale in sizes]
    expected = [scale * x @ down.T @ up.T for down, up, scale in adapters]
    found = step_updates(x, StackedAdapters.of(adapters, x.dtype), backend)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-5)


def test_a_cpu_layer_norm_sums_its_weights_gradients_in_fp32():
    x, dout = torch.randn(2, 20_000, 8).bfloat16()
    weight, bias = torch.ones(8, requires_grad=True), torch.zeros(8, requires_grad=True)
    exact = torch.nn.functional.layer_norm(x.double(), (8,), weight.double(), bias.double(), 1e-6)
    found, expected = (torch.autograd.grad(y, (weight, bias), dout) for y in (layer_norm(x, weight, bias, 1e-6), exact))
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=0)


def test_norm_rotary_with_ragged_heads_and_an_odd_half():
    x, weight, angles = (torch.randn(shape, device=DEVICE) for shape in ((7, 3, 18), (18,), (7, 9)))
    cos, sin = angles.repeat(1, 2).cos(), angles.repeat(1, 2).sin()
    expected = rotate(rms_norm(x, (18,), weight, 1e-6), cos, sin)
    torch.testing.assert_close(norm_rotate(x, weight, 1e-6, cos, sin, "triton"), expected)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_logprob_with_banned_tokens_and_a_sure_policy(backend):
    logits = torch.randn(3, 5000, device=DEVICE)
    logits[0, :4500], logits[1, 4600], logits[2, 7] = -torch.inf, 300.0, torch.nan
    scores = token_logprobs(logits.requires_grad_(), torch.tensor([4600] * 3, device=DEVICE), 1.0, True, backend)
    policy = torch.distributions.Categorical(logits=logits[:2].double())
    torch.testing.assert_close(scores[:2], torch.stack([policy.logits[:, 4600], policy.entropy()], 1).float())
    assert scores[2].isnan().all(), "a NaN must show, not vanish"
    assert torch.autograd.grad(scores[:2].sum(), logits)[0][:2].isfinite().all()


def test_library_slices_merged_by_the_triton_kernel():
    case = Case("shared_prefix", [(40, [9, 9, 5]), (3, [2])])
    q, k, v, dout = inputs = random_inputs(len(case.mask), dim=24)
    backend, spans = SlicedBackend(library_torch, merge_on="triton"), spans_of(case.mask).tobytes()
    out, lse = backend.forward(q, k, v, spans, 24**-0.5, empty_softmax(q))
    assert_all_close([out, *backend.backward(dout, q, k, v, out, lse, spans, 24**-0.5)], dense_results(case, inputs))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.slow
def test_the_model_on_all_kernels_in_bfloat16(autocast):
    prompts, groups = [prompt(video(2))], [completions(9, 9)]
    model = new_model(num_hidden_layers=3, num_attention_heads=2, num_key_value_heads=1)
    with torch.autograd.profiler.profile() as profile:
        assert_bfloat16_within_twice_stocks_error(model, prompts, groups, autocast, backend="triton")
    ran = {event.name.removeprefix("vlkernels::") for event in profile.function_events}
    assert {"add_layer_norm", "_RotateQKV", "gelu", "norm_rotate", "logprob", "place_rows"} <= ran


def test_a_tower_block_moves_a_third_of_stocks_bytes():
    assert block_bytes(patched=True) <= block_bytes(patched=False) / 3


@pytest.mark.skipif(DEVICE == "cuda", reason="counts in the interpreter")
@pytest.mark.parametrize(
    ("mask", "dim"), [(vlk.Mask.shared_prefix([(400, [124, 30])]), 128), (vlk.Mask.bidirectional([200, 70]), 72)]
)
def test_the_flop_count_is_what_the_kernel_issues(mask, dim):
    from tests.support.interpreter import counts

    counts.clear()
    vlk.attention(*random_inputs(len(mask), 1, 1, dim, torch.float16)[:3], mask, backend="triton")
    assert counts["flops"] == attention_flops_issued(mask, dim)

"""The gated delta net's ops against their definitions, and flash-linear-attention's real kernels against those."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
import triton.language as tl
from torch.nn.functional import conv1d, silu
from torch.utils.flop_counter import FlopCounterMode
from triton.runtime.autotuner import Autotuner

import vlkernels as vlk
from tests.support.attention import DEVICE
from tests.support.models import completions, new_recurrent_model, stock_group_logprobs, values_and_gradients
from vlkernels.backends.transformers.demo_models import with_checkpointing
from vlkernels.ops import launching
from vlkernels.ops.checks import error_ratio
from vlkernels.ops.delta_net import convolve, delta_rule, library, naive
from vlkernels.ops.rotary import norm_rotate

LENGTHS = [2, 70, 1, 129, 64]


def convolution_inputs(lengths, dtype, kernel=4):
    shapes = (sum(lengths), 24), (24, kernel), (len(lengths), kernel - 1, 24)
    return [torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes]


def rule_inputs(lengths, dtype, decay=0.05, keys=(2, 16), values=(4, 24)):
    q, k, v, g, beta = (torch.randn(sum(lengths), *row) for row in (keys, keys, values, values[:1], values[:1]))
    state, wide = torch.randn(len(lengths), values[0], keys[1], values[1]), torch.promote_types(dtype, torch.float32)
    inputs = q.to(dtype), k.to(dtype), v.to(dtype), -decay * g.abs().to(wide), beta.sigmoid().to(dtype), state.to(wide)
    return [x.to(DEVICE) for x in inputs]


def convolution_by_sequence(x, weight, history, lengths):
    rows = (torch.cat(pair).T for pair in zip(history, x.split(lengths), strict=True))
    return silu(torch.cat([conv1d(one, weight[:, None], groups=len(weight)).T for one in rows]))


def rule_by_token(q, k, v, g, beta, states, lengths):
    q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[:, :, None] for x in (q, k))
    outs, finals = [], []
    for state, tokens in zip(states, torch.arange(len(q)).split(lengths), strict=True):
        for t in tokens.tolist():
            state = state * g[t, :, None, None].exp()
            state = state + beta[t, :, None, None] * k[t].mT @ (v[t, :, None] - k[t] @ state)
            outs.append((q[t] @ state)[:, 0] / q.shape[3] ** 0.5)
        finals.append(state)
    return torch.stack(outs), torch.stack(finals)


def results_and_gradients(function, inputs, *arguments):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(*leaves, *arguments)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    douts = [(torch.arange(x.numel(), device=DEVICE) * 7 % 13 - 6).view(x.shape).to(x.dtype) for x in results]
    return [*results, *torch.autograd.grad(results, leaves, douts)]


@pytest.fixture(params=[2**23, 2**11], ids=["whole", "in blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(naive, "_BLOCK_VALUES", request.param)


@pytest.mark.parametrize(("lengths", "kernel"), [(LENGTHS, 4), ([1, 1], 2), ([3], 1)])
def test_the_convolution_and_its_gradients(lengths, kernel, blocks):
    inputs = convolution_inputs(lengths, torch.float64, kernel)
    expected = results_and_gradients(convolution_by_sequence, inputs, lengths)
    torch.testing.assert_close(results_and_gradients(convolve, inputs, lengths, "torch"), expected)


@pytest.mark.parametrize(("lengths", "decay"), [(LENGTHS, 0.05), ([70], 40.0), ([1, 1], 1.0)])
def test_the_rule_and_its_gradients(lengths, decay, blocks):
    inputs = rule_inputs(lengths, torch.float64, decay)
    expected = results_and_gradients(rule_by_token, inputs, lengths)
    torch.testing.assert_close(results_and_gradients(delta_rule, inputs, lengths, "torch"), expected)


@pytest.mark.parametrize(("function", "make"), [(convolve, convolution_inputs), (delta_rule, rule_inputs)])
def test_a_nan_stays_in_its_sequence(function, make):
    inputs = make([3, 2, 70], torch.float32)
    before = results_and_gradients(function, inputs, [3, 2, 70], "torch")
    inputs[0][3:5] = torch.nan
    for old, new in zip(before, results_and_gradients(function, inputs, [3, 2, 70], "torch"), strict=True):
        if len(old) == 75:
            assert torch.equal(old[:3], new[:3]) and torch.equal(old[5:], new[5:])


def test_the_flop_count_is_the_chunked_forms():
    inputs = rule_inputs([128], torch.float32)
    with FlopCounterMode(display=False) as formula:
        delta_rule(*(x.to("meta") for x in inputs), [128], "auto")
    with FlopCounterMode(display=False) as products:
        naive.delta_rule(*inputs, [128])
    assert formula.get_total_flops() == products.get_total_flops() > 0


@pytest.mark.parametrize(("dim", "turned", "dtype"), [(256, 64, torch.bfloat16), (22, 6, torch.float32)])
def test_a_zero_centered_norm_with_a_partial_rotation(dim, turned, dtype):
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm, apply_rotary_pos_emb

    x, weight, angles = (torch.randn(shape, device=DEVICE) for shape in ((7, 3, 2 * dim), (dim,), (7, turned // 2)))
    inputs, tables = [x.to(dtype), weight.to(dtype)], [f(angles.repeat(1, 2)).to(dtype) for f in (torch.cos, torch.sin)]

    def stock(x, weight):
        normed = torch.func.functional_call(Qwen3_5RMSNorm(dim), {"weight": weight}, x[..., :dim])
        return apply_rotary_pos_emb(normed, normed, *(table.to(x.dtype) for table in tables))[0]

    plain, exact = results_and_gradients(stock, inputs), results_and_gradients(stock, [x.double() for x in inputs])
    for backend in ("torch", "triton"):
        ours = results_and_gradients(
            lambda x, w, b: norm_rotate(x[..., :dim], w, 1e-6, *tables, b, True), inputs, backend
        )
        assert error_ratio(ours, plain, exact) <= 2


@pytest.fixture
def served(monkeypatch):
    """The library is offered every tensor, as a GPU's are. This records what serves."""
    choice = SimpleNamespace(on_gpu=lambda _: True, served=defaultdict(set))
    monkeypatch.setattr(library, "choice", choice)
    return choice.served


@pytest.fixture
def fla(monkeypatch):
    """Without a GPU, its kernels are interpreted, each in the first configuration that it would try."""
    from fla.ops.common import chunk_delta_h

    def counters(*bounds):  # the interpreter would count in Python's integers, which have no `to`
        return (tl.full((), step, tl.int32) for step in launching.runtime_range(*bounds))

    if DEVICE == "cpu":
        prune = Autotuner.prune_configs
        monkeypatch.setattr(Autotuner, "prune_configs", lambda *args: prune(*args)[:1])
        monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0] * 3)
        monkeypatch.setattr(chunk_delta_h, "range", counters, raising=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "definition", "make"),
    [(library.convolve, convolution_by_sequence, convolution_inputs), (library.delta_rule, rule_by_token, rule_inputs)],
    ids=["convolution", "rule"],
)
def test_the_librarys_kernels_take_our_calls(kernel, definition, make, fla):
    lengths, tolerance = [2, 70, 1], 1e-5 if DEVICE == "cpu" else 1e-2  # a GPU multiplies in TF32
    inputs = make(lengths, torch.float32)
    exact = results_and_gradients(definition, [x.double() for x in inputs], lengths)
    for result, truth in zip(results_and_gradients(kernel, inputs, lengths), exact, strict=True):
        assert (result - truth).abs().max() <= tolerance * truth.abs().max()


@pytest.mark.slow
def test_a_model_checks_the_library_inside_a_checkpoint_and_then_trains_on_it(fla, served, first_use):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = new_recurrent_model(tower=False, linear_num_key_heads=1, linear_num_value_heads=2, **layers)
    batch = [{"input_ids": completions(20)[0][None]}], [completions(5, 2)]
    exact = values_and_gradients(model, stock_group_logprobs(model.bfloat16().float(), *batch))
    plain = values_and_gradients(model, stock_group_logprobs(model.bfloat16(), *batch))
    vlk.patch(with_checkpointing(model).train(), activation_budget="off")
    ours = values_and_gradients(model, vlk.completion_logprobs(model, *batch))
    assert [name for name, x in exact.items() if not (ours[name] - x).norm() <= 2 * (plain[name] - x).norm()] == []
    assert served == {"convolution": {"fla"}, "delta_rule": {"fla"}}
    assert {"fla/convolution", "fla/delta_rule"} <= {check["kernel"] for check in first_use.stored()}


def test_a_library_that_drops_the_states_gradient_is_replaced(served, first_use, monkeypatch):
    def faulty(q, k, v, g, beta, state, lengths):
        return delta_rule(q, k, v, g, beta, state.detach() + 0 * state, lengths, "torch")

    monkeypatch.setattr(library, "_release", lambda: "0.6")
    monkeypatch.setitem(vars(library.RULE), "kernel", faulty)
    inputs = rule_inputs([5, 2], torch.bfloat16)
    with torch.no_grad():
        assert library.RULE.serves(inputs, [5, 2], "auto")
    with pytest.warns(UserWarning, match=r"fla/delta_rule failed its check \(backward, bfloat16\)"):
        results = results_and_gradients(delta_rule, inputs, [5, 2], "auto")
    assert all(map(torch.equal, results, results_and_gradients(delta_rule, inputs, [5, 2], "torch")))


def test_without_the_library_a_gpu_is_told_the_extra_but_only_in_16_bits(served, monkeypatch):
    monkeypatch.setattr(library, "_release", lambda: None)
    delta_rule(*rule_inputs([3], torch.float32), [3], "auto")
    with pytest.warns(UserWarning, match=r"pip install 'vlkernels\[fla\]'"):
        delta_rule(*rule_inputs([3], torch.bfloat16), [3], "auto")
    assert served == {"delta_rule": {"torch"}}

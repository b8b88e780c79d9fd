"""The fused decoder against PEFT's and Transformers' own code."""

import pytest
import torch
import transformers
from peft import LoraConfig
from torch.utils.flop_counter import FlopCounterMode

import vlkernels as vlk
from instruments.budgets import budget_for_step
from tests.support import models
from tests.support.attention import DEVICE
from tests.support.calls import Calls
from tests.support.models import assert_same, stock_group_logprobs, values_and_gradients, with_lora
from vlkernels.backends.transformers.tuned.fused import is_fused_mlp, is_fused_norm

EVERY = r".*layers.*_proj"


def batch():
    return [{"input_ids": models.completions(40)[0][None]}], [models.completions(9, 7, seed=1)]


def fused_calls(model, expected, **options):
    with torch.autograd.profiler.profile() as profile:
        logprobs = vlk.completion_logprobs(vlk.patch(model, **options), *batch())
    assert_same(values_and_gradients(model, logprobs), expected)
    return sum(event.name == "_Project" for event in profile.function_events)


def second_adapter(model):
    model.add_adapter("other", LoraConfig(r=2, target_modules=EVERY, init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])


def hook_on(suffix):
    def change(model):
        for name, module in model.named_modules():
            if name.endswith(suffix):
                module.register_forward_hook(lambda _, __, out: 1.5 * out)

    return change


def train_the_rest(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_A" not in name or "v_proj" in name)


@pytest.mark.parametrize(
    ("options", "change", "fused"),
    [
        ({"lora_alpha": 12, "use_rslora": True, "rank_pattern": {"k_proj": 2}}, None, True),
        ({"targets": r".*\.(v|up)_proj"}, None, True),
        ({}, train_the_rest, True),
        ({"lora_dropout": 0.5}, torch.nn.Module.eval, True),
        ({}, hook_on("q_proj"), True),
        ({"use_dora": True}, None, False),
        ({"lora_bias": True, "targets": r".*self_attn.*_proj"}, None, False),
        ({}, second_adapter, False),
        ({}, hook_on("lora_B.default"), False),
        ({}, hook_on("base_layer"), False),
    ],
)
def test_adapters_are_fused_or_keep_pefts_code(options, change, fused):
    model = with_lora(models.new_text_model(attention_bias=True), **{"targets": EVERY} | options)
    if change:
        change(model)
    expected = values_and_gradients(model, stock_group_logprobs(model, *batch()))
    assert (fused_calls(model, expected) > 0) == fused


def test_dropout_in_training_and_the_torch_back_end_keep_pefts_code():
    model = with_lora(models.new_text_model(), EVERY, lora_dropout=1e-9)
    expected = values_and_gradients(model, stock_group_logprobs(model.train(), *batch()))
    assert fused_calls(model, expected) == 0
    assert fused_calls(model.eval(), expected) > 0
    assert fused_calls(model, expected, backend="torch") == 0


@pytest.mark.slow
@pytest.mark.parametrize("new", [models.new_text_model, lambda: models.new_recurrent_model(tower=False)])
def test_the_norms_and_swiglu_as_kernels(new):
    model = new()
    expected = values_and_gradients(model, stock_group_logprobs(model, *batch()))
    with Calls() as calls:
        fused_calls(model, expected, backend="triton")
    layers = model.config.num_hidden_layers
    gated = layers + model.config.layer_types.count("linear_attention")  # a recurrent layer's norm is one of each
    assert [calls.count[name] for name in ("rms_norm", "add_rms_norm", "swiglu_backward")] == [gated, layers, gated]


def test_every_product_is_counted_and_the_last_is_not_run_again():
    def flops(step, **options):
        model = vlk.patch(with_lora(models.new_text_model(), EVERY), activation_budget="1GiB", **options)
        with budget_for_step(step), FlopCounterMode(display=False) as counter:
            vlk.completion_logprobs(model, *batch()).sum().backward()
        return counter.get_total_flops()

    assert flops(0) == flops(0, backend="torch")
    rows, width, inner, rank = 40 + 16, 64, 96, 4
    attention = sum(2 * (size * width + rank * (size + width)) for size in (64, 32, 32, 64))
    mlp = 2 * 2 * (inner * width + rank * (inner + width)) + 2 * rank * inner
    assert flops(1) - flops(0) == rows * (attention + mlp)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("backend", ["auto", pytest.param("triton", marks=pytest.mark.slow)])
def test_bfloat16_with_pefts_fp32_adapters_errs_at_most_twice_as_much_as_stock(backend, autocast):
    def new(dtype):
        model = with_lora(models.new_text_model().bfloat16(), EVERY)
        return model.double() if dtype == torch.float64 else model

    exact = new(torch.float64)
    exact, model = values_and_gradients(exact, stock_group_logprobs(exact, *batch())), new(torch.bfloat16)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}

    def errors(score):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            logprobs = score(model, *batch())
        return {name: (value - exact[name]).norm() for name, value in values_and_gradients(model, logprobs).items()}

    stock = errors(stock_group_logprobs)
    vlk.patch(model, backend=backend)
    worst = max(error / stock[name] for name, error in errors(vlk.completion_logprobs).items())
    print(f"{worst:.2f} times stock's error")
    assert worst <= 2


@pytest.mark.parametrize("lora", [False, True])
def test_fp32_weights_under_autocast_are_run_again_alike(lora):
    def results(step):
        model = with_lora(models.new_text_model(), EVERY) if lora else models.new_text_model()
        with budget_for_step(step), torch.autocast(DEVICE, torch.bfloat16):
            logprobs = vlk.completion_logprobs(vlk.patch(model, activation_budget="1GiB"), *batch())
        return values_and_gradients(model, logprobs)

    assert_same(results(2), results(0), tolerance=2**-7)


def test_a_loaded_model_is_fused_and_gets_its_hub_kernels_back(tmp_path):
    models.new_text_model().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    before, layer = getattr(model, "use_kernels", False), model.model.layers[0]
    layer.forward = lambda: None
    with pytest.raises(TypeError, match="has been overridden"):
        vlk.patch(model)
    assert getattr(model, "use_kernels", False) == before
    del layer.forward
    vlk.patch(model).train()
    assert is_fused_norm(layer.input_layernorm) and is_fused_mlp(layer.mlp, "auto")
    assert getattr(vlk.unpatch(model), "use_kernels", False) == before

"""Code of the user's in a model is run, or refused by name. It is never skipped."""

from functools import wraps

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_full_backward_hook
from torch.utils._pytree import tree_map_only
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen

import vlkernels as vlk
from instruments.budgets import budget_for_step
from instruments.generic_models import generic_model
from tests.support import models
from tests.support.models import assert_same, new_model, stock_group_logprobs, values_and_gradients, with_lora
from vlkernels.backends.transformers.tuned.fused import is_fused_linear, is_fused_mlp, is_fused_norm


def batch():
    return [models.prompt(models.video(2, 64, 64), text="?")], [models.completions(3, 2)]


def results(model, score):
    return values_and_gradients(model, score(model, *batch()))


def replace(monkeypatch, owner, name="forward", disguised=True):
    stock = getattr(owner, name)

    def scaled(*args, **kwargs):
        return tree_map_only(torch.Tensor, lambda x: 1.5 * x if x.is_floating_point() else x, stock(*args, **kwargs))

    monkeypatch.setattr(owner, name, wraps(stock)(scaled) if disguised else scaled)


def adapted():
    model = with_lora(new_model(), r".*layers.*_proj")
    model.base_model.model.model.visual.patch_embed.requires_grad_()
    return model


FUSED = [
    *(qwen.Qwen3VLTextMLP, qwen.Qwen3VLTextRMSNorm, qwen.Qwen3VLVisionMLP, peft.tuners.lora.Linear),
    *(type(transformers.activations.ACT2FN[name]) for name in ("silu", "gelu_pytorch_tanh")),
    *(nn.Linear, nn.LayerNorm, nn.Conv3d, nn.Identity),
]


@pytest.mark.parametrize(("kind", "name"), [*((kind, "forward") for kind in FUSED), (nn.Conv3d, "_conv_forward")])
def test_a_fused_modules_class_may_be_changed_after_the_patch(kind, name, monkeypatch):
    stock, model = adapted(), vlk.patch(adapted())
    before = vlk.completion_logprobs(model, *batch())
    replace(monkeypatch, kind, name)
    expected = results(stock, stock_group_logprobs)
    assert not torch.allclose(expected["values"], before, atol=1e-3)
    assert_same(results(model, vlk.completion_logprobs), expected)


def test_a_forward_borrowed_from_another_stock_class_is_not_fused(monkeypatch):
    layer = new_model().model.language_model.layers[0]
    assert (
        is_fused_mlp(layer.mlp, "auto") and is_fused_norm(layer.input_layernorm) and is_fused_linear(layer.mlp.up_proj)
    )
    monkeypatch.setattr(type(layer.mlp), "forward", qwen.Qwen3VLVisionMLP.forward)
    monkeypatch.setattr(nn.Linear, "forward", torch.no_grad()(nn.Linear.forward))
    monkeypatch.setattr(type(layer.input_layernorm), "__call__", lambda self, x: x, raising=False)
    assert not is_fused_mlp(layer.mlp, "auto") and not is_fused_norm(layer.input_layernorm)
    assert not is_fused_linear(layer.mlp.up_proj)


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_global_hooks_run_even_if_they_are_removed_before_backward(direction, level):
    def forward_hook(module, _, output):
        return 1.1 * output if isinstance(module, tuple(FUSED)) else None

    def backward_hook(module, gradients, _):
        return (2 * gradients[0],) if isinstance(module, qwen.Qwen3VLTextMLP) else None

    def hooked(model, score):
        is_forward = direction == "forward"
        with (
            register_module_forward_hook(forward_hook)
            if is_forward
            else register_module_full_backward_hook(backward_hook)
        ):
            logprobs = score(model, *batch())
        return values_and_gradients(model, logprobs)

    expected = hooked(adapted(), stock_group_logprobs)
    with budget_for_step(level):
        actual = hooked(vlk.patch(adapted(), activation_budget="1GiB", vision_chunk=16), vlk.completion_logprobs)
    assert_same(actual, expected)


def test_a_class_that_is_changed_back_before_a_recomputing_backward_is_refused(monkeypatch):
    model = vlk.patch(adapted(), activation_budget="1GiB")
    with monkeypatch.context() as during, budget_for_step(2):
        replace(during, qwen.Qwen3VLTextMLP)
        logprobs = vlk.completion_logprobs(model, *batch())
    with pytest.raises(RuntimeError, match=r"MLP\.forward was changed between forward and backward"):
        logprobs.sum().backward()


BYPASSED = [
    *((getattr(qwen, f"Qwen3VL{name}"), "forward") for name in ("ForConditionalGeneration", "Model", "TextModel")),
    *((getattr(qwen, f"Qwen3VLText{name}"), "forward") for name in ("DecoderLayer", "Attention")),
    *((getattr(qwen, f"Qwen3VLVision{name}"), "forward") for name in ("Model", "Block", "Attention", "PatchEmbed")),
    (qwen.Qwen3VLModel, "get_video_features"),
    (qwen.Qwen3VLTextModel, "_deepstack_process"),
    (qwen, "apply_rotary_pos_emb"),
    (qwen, "apply_rotary_pos_emb_vision"),
]


@pytest.mark.parametrize("disguised", [False, True])
@pytest.mark.parametrize(("owner", "name"), BYPASSED)
def test_code_that_the_packed_path_stands_in_for_is_refused_before_and_after_the_patch(
    owner, name, disguised, monkeypatch
):
    model, message = vlk.patch(new_model()), rf"{owner.__name__}\.{name}\b"
    replace(monkeypatch, owner, name, disguised)
    with pytest.raises(TypeError, match=message):
        vlk.patch(new_model())
    with pytest.raises(ValueError, match=message):
        vlk.completion_logprobs(model, *batch())
    if disguised:  # Transformers reads the signatures
        inputs = models.padded_batch(*batch())
        with pytest.warns(UserWarning, match=message):
            logits = model(**inputs).logits
        assert_same({"": logits}, {"": new_model()(**inputs).logits})


def test_a_custom_attention_function_and_dropout_in_the_tower_are_refused(monkeypatch):
    model = vlk.patch(new_model().train())
    model.model.visual.blocks[0].attn.attention_dropout = 0.1
    with pytest.raises(ValueError, match="attention dropout in the vision tower"):
        vlk.completion_logprobs(model, *batch())
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "capped", lambda *_, **__: None)
    model.config.text_config._attn_implementation = "capped"
    with pytest.raises(ValueError, match="the attention function 'capped'"):
        vlk.completion_logprobs(model.eval(), *batch())


def tuned_norms(model):
    names = ["q_norm", "input_layernorm", "post_attention_layernorm", "norm", "norm1", "norm2"]
    model = peft.get_peft_model(model, peft.LNTuningConfig(target_modules=names))
    generator = torch.Generator().manual_seed(0)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator).to(weight.device)
    return model


def around(part, **options):
    def wrap(model):
        setattr(model.model, part, with_lora(getattr(model.model, part), "all-linear", **options))
        return model

    return wrap


PEFT = {
    "norms": (new_model, tuned_norms),
    "recurrent norms": (models.new_recurrent_model, tuned_norms),
    "tower": (new_model, around("visual", modules_to_save=["merger"])),
    "decoder": (new_model, around("language_model")),
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("case", PEFT)
def test_peft_on_the_norms_or_around_one_part(case, patch_first):
    new, adapt = PEFT[case]
    expected = results(adapt(new()), stock_group_logprobs)
    model = adapt(vlk.patch(new(), vision_chunk=16)) if patch_first else vlk.patch(adapt(new()), vision_chunk=16)
    assert any("lora_" in name or "ln_tuning" in name for name in expected)
    assert_same(results(model, vlk.completion_logprobs), expected)
    assert_same(results(vlk.unpatch(model), stock_group_logprobs), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("new", "whole"),
    [(models.new_text_model, False), (new_model, True), (lambda: generic_model("llama").to(models.DEVICE), False)],
)
def test_a_compiled_model_decodes_in_one_graph(new, whole):
    """`generate` compiles the whole call, and Transformers' manual compiles `forward`."""
    ids, graphs = torch.arange(3, 11, device=models.DEVICE)[None], []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def generate(model, **options):
        return model.generate(ids, max_new_tokens=4, do_sample=False, cache_implementation="static", **options)

    torch.compiler.reset()
    expected, model, options = generate(new().eval()), vlk.patch(new().eval()), {}
    if whole:
        options["compile_config"] = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
        options["compile_config"]._compile_all_devices = True
    else:
        model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    assert torch.equal(generate(model, **options), expected)
    assert 1 <= len(graphs) <= 2

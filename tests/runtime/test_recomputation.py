"""Work that is redone in backward gives the gradient of a stock model that redoes nothing, or a clear error."""

from contextlib import ExitStack

import pytest
import torch
from peft import LoraConfig
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import vlkernels as vlk
from tests.support.models import (
    assert_same,
    completions,
    gradients,
    new_model,
    prompt,
    stock_group_logprobs,
    values_and_gradients,
    video,
    weighted_sum,
    with_lora,
)
from vlkernels.layout import rules
from vlkernels.models import grid_towers

# The modules that each way of recomputing runs again.
TARGETS = {
    "tiles": r".*layers\.1\.mlp\.up_proj",
    "chunks": r".*visual\.merger\.linear_fc1",
    "large blocks": r".*blocks\.1\.attn\.qkv",
    "checkpointed blocks": r".*blocks\.1\.attn\.qkv",
    "head": "lm_head",
    "layers": r".*layers\.1\.self_attn\.v_proj",
    "reentrant layers": r".*layers\.1\.mlp\.up_proj",
    "wrapped layers": r".*layers\.1\.self_attn\.v_proj",
}


def batch():
    return [prompt(video(4, 64, 64), text="?")], [completions(3, 4)]


def adapted(site, **options):
    model = with_lora(new_model(num_hidden_layers=3), TARGETS[site], **options)
    model.add_adapter("other", LoraConfig(r=4, target_modules=TARGETS[site], init_lora_weights=False))
    model.base_model.model.model.visual.patch_embed.requires_grad_()  # so that backward passes through everything
    return model.train(), next(module for module in model.modules() if hasattr(module, "lora_A"))


def recomputing(model, site, monkeypatch):
    if site in ("tiles", "reentrant layers"):
        monkeypatch.setattr(rules, "_MLP_TILE_VALUES", 192 * 32)
    if site == "head":
        monkeypatch.setattr(rules, "_HEAD_CHUNK_TOKENS", 4)
    if site == "large blocks":
        monkeypatch.setattr(grid_towers, "_CHUNK_ACTIVATIONS", 0)
    if site in ("checkpointed blocks", "layers", "reentrant layers"):
        model.gradient_checkpointing_enable({"use_reentrant": site == "reentrant layers"})
    if site == "wrapped layers":
        layers = model.base_model.model.model.language_model.layers
        layers[1] = checkpoint_wrapper(layers[1])
    # Under the default budget a small model's layers are neither checkpointed nor tiled.
    budget = "off" if site in ("tiles", "layers", "reentrant layers") else "auto"
    return vlk.patch(model, vision_chunk=16 if site == "chunks" else None, activation_budget=budget)


def gradients_after(change, model, score, hooked):
    torch.manual_seed(2)
    with ExitStack() as undo, hooked.register_forward_hook(lambda _, __, output: 1.5 * output) as hook:
        loss = weighted_sum(score(model, *batch()))
        change(model, hook, undo)
        loss.backward()
    return {name.replace("._checkpoint_wrapped_module", ""): grad for name, grad in gradients(model).items()}


def switch_everything(model, hook, undo):
    model.set_adapter("other")
    undo.enter_context(model.disable_adapter())
    hook.remove()
    for module in model.eval().modules():
        if hasattr(module, "lora_A"):
            module.scale_layer(3)
            module.lora_A["default"].requires_grad_()


@pytest.mark.parametrize("site", TARGETS)
def test_adapters_hooks_and_frozen_weights_are_as_in_forward(site, monkeypatch):
    stock, layer = adapted(site)
    expected = gradients_after(switch_everything, stock, stock_group_logprobs, layer)
    model, layer = adapted(site)
    actual = gradients_after(switch_everything, recomputing(model, site, monkeypatch), vlk.completion_logprobs, layer)
    assert any("lora_A" in name for name in actual)
    assert_same(actual, expected)
    assert (layer.training, layer.active_adapters, len(layer._forward_hooks)) == (False, ["other"], 0)


@pytest.mark.parametrize("site", TARGETS)
def test_dropout_is_repeated_after_eval(site, monkeypatch):
    results = []
    for change in (lambda *_: None, lambda model, *_: model.eval()):
        model, layer = adapted(site, lora_dropout=0.5)
        results.append(gradients_after(change, recomputing(model, site, monkeypatch), vlk.completion_logprobs, layer))
    assert_same(*results, tolerance=1e-6)


def step(layer):
    with torch.no_grad():
        layer.lora_B["default"].weight.add_(1)


WEIGHT_CHANGES = {
    "step": step,
    "load": lambda layer: layer.load_state_dict(layer.state_dict()),
    "assign": lambda layer: layer.load_state_dict(layer.state_dict(), assign=True),
    "new data": lambda layer: setattr(layer.base_layer.weight, "data", 2 * layer.base_layer.weight.data),
    "merge": lambda layer: layer.merge(),
}


@pytest.mark.parametrize(
    ("site", "change"),
    [*((site, "step") for site in TARGETS if site != "tiles"), *(("tiles", change) for change in WEIGHT_CHANGES)],
)
def test_changed_weights_are_refused(site, change, monkeypatch):
    model, layer = adapted(site)
    logprobs = vlk.completion_logprobs(recomputing(model, site, monkeypatch), *batch())
    WEIGHT_CHANGES[change](layer)
    with pytest.raises(RuntimeError, match="between forward and backward"):
        logprobs.sum().backward()


def test_a_reference_pass_may_come_before_backward(monkeypatch):
    monkeypatch.setattr(rules, "_MLP_TILE_VALUES", 128 * 32)
    model = with_lora(new_model(moe=True), "all-linear", target_parameters=["mlp.experts.down_proj"])
    expected = values_and_gradients(model, stock_group_logprobs(model, *batch()))
    logprobs = vlk.completion_logprobs(vlk.patch(model, vision_chunk=16, activation_budget="off"), *batch())
    with torch.no_grad():
        vlk.completion_logprobs(model, *batch())
        with model.disable_adapter():
            vlk.completion_logprobs(model, *batch())
    assert_same(values_and_gradients(model, logprobs), expected)


@pytest.mark.parametrize(("reentrant", "vision_chunk", "calls"), [(False, None, 1), (False, 16, 4), (True, 16, 1)])
def test_a_blocks_own_checkpoint_function(reentrant, vision_chunk, calls):
    """With chunks it is called again when each is recomputed. A reentrant one is given up after its first call."""
    model, seen = new_model(), []
    expected = values_and_gradients(model, stock_group_logprobs(model, *batch()))

    def own(function, *inputs):
        seen.append(function)
        return checkpoint(function, *inputs, use_reentrant=reentrant)

    block = model.model.visual.blocks[1]
    block.gradient_checkpointing, block._gradient_checkpointing_func = True, own
    accumulated = []
    block.mlp.linear_fc1.weight.register_post_accumulate_grad_hook(accumulated.append)
    logprobs = vlk.completion_logprobs(vlk.patch(model, vision_chunk=vision_chunk), *batch())
    assert_same(values_and_gradients(model, logprobs), expected)
    assert (len(seen), len(accumulated), block.gradient_checkpointing) == (calls, 1, True)

"""The decoder's MLP in tiles: the stock gradients, for no more work than checkpointing."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import vlkernels as vlk
from tests.support.attention import DEVICE
from tests.support.models import (
    assert_same,
    mixed_groups,
    new_model,
    record_rows,
    stock_group_logprobs,
    values_and_gradients,
    with_lora,
)
from vlkernels.layout import rules
from vlkernels.ops.tiled import tiled


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(rules, "_MLP_TILE_VALUES", 192 * 64)
    monkeypatch.setenv("VLKERNELS_ACTIVATION_BUDGET", "off")  # a layer that the budget keeps whole is not tiled


MODELS = {
    "dense": new_model,
    "moe": lambda: new_model(moe=True),
    "lora": lambda: with_lora(new_model(), "all-linear"),
    "lora on experts": lambda: with_lora(new_model(moe=True), target_parameters=["mlp.experts.down_proj"]),
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_stock_gradients_for_two_runs_of_each_row(kind, checkpointing):
    model = MODELS[kind]()
    expected = values_and_gradients(model, stock_group_logprobs(model, *mixed_groups()))
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    layer = next(module for module in vlk.patch(model).modules() if hasattr(module, "self_attn"))
    tokens, tiles = record_rows(layer.input_layernorm), record_rows(layer.mlp)
    assert_same(values_and_gradients(model, vlk.completion_logprobs(model, *mixed_groups())), expected)
    assert max(tiles) < tokens[0] / 2
    assert sum(tiles) == 2 * tokens[0]


def test_gradient_hooks_run_once():
    model = new_model()
    model.model.language_model.layers[1].mlp.up_proj.weight.register_hook(lambda grad: 3 * grad)
    expected = values_and_gradients(model, stock_group_logprobs(model, *mixed_groups()))
    assert_same(values_and_gradients(model, vlk.completion_logprobs(vlk.patch(model), *mixed_groups())), expected)


@pytest.mark.parametrize("outer", [None, False, True])
def test_dropout_and_autocast_repeat_in_backward(outer):
    mlp = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5)).to(DEVICE)
    x = torch.randn(1, 12, 8, device=DEVICE, requires_grad=True)

    def results(function):
        torch.manual_seed(3)
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
            out = function(x) if outer is None else checkpoint(function, x, use_reentrant=outer)
        x.grad = None
        return values_and_gradients(mlp, out) | {"x": x.grad}

    expected = results(lambda x: torch.cat([tile + mlp(tile) for tile in x.chunk(3, dim=1)], dim=1))
    assert_same(results(lambda x: tiled(lambda tile: tile + mlp(tile), x, list(mlp.parameters()), 3)), expected, 1e-6)


def test_an_unlisted_trained_tensor_is_refused():
    hidden_gain = torch.ones(8, requires_grad=True)
    out = tiled(lambda tile: tile * hidden_gain, torch.randn(1, 6, 8, requires_grad=True), [], 2)
    with pytest.raises(RuntimeError, match="tile_mlp=False"):
        out.sum().backward()

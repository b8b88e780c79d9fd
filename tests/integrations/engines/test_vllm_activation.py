"""What vLLM's plugin loader does and does not change, and the tower and back end that it leaves, without an engine."""

import inspect
import os
import sys
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import ModelRegistry, plugins
from vllm.model_executor import custom_op
from vllm.model_executor.models import qwen2_5_vl, qwen3_vl
from vllm.v1.attention.backends.registry import _ATTN_OVERRIDES, AttentionBackendEnum

from instruments.hosts.vllm_tower import new_tower, one_rank
from instruments.hosts.vllm_worker import install_stand_ins
from tests.support.models import (
    image,
    new_qwen2_5_vl_model,
    processor,
    prompt,
    qwen2_5_vl_processor,
    record_rows,
    video,
)
from vlkernels.integrations import vllm as entry
from vlkernels.integrations.vllm import plugin
from vlkernels.integrations.vllm.tower import settings
from vlkernels.models.small import small_model
from vlkernels.ops.add_layer_norm import kernel as add_layer_norm
from vlkernels.ops.rotary import kernel as rotary

WRAPPED = [
    (qwen3_vl.Qwen3_VisionTransformer, "forward"),
    (qwen3_vl, "run_dp_sharded_mrope_vision_model"),
    (qwen2_5_vl.Qwen2_5_VisionTransformer, "forward"),
    (qwen2_5_vl, "run_dp_sharded_mrope_vision_model"),
]


@pytest.fixture(autouse=True)
def a_process_that_has_loaded_no_plugin(monkeypatch):
    for owner, name in WRAPPED:
        monkeypatch.setattr(owner, name, inspect.unwrap(getattr(owner, name)))
    monkeypatch.setattr(plugin, "_installed", False)
    monkeypatch.setattr(plugins, "plugins_loaded", False)
    with mock.patch.dict(os.environ):
        yield


def state_of_vllm():
    """Every function and class of its loaded modules, every attribute of those classes, and its registries."""
    state = {}
    for path, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if path.partition(".")[0] == "vllm" else ():
            if inspect.isfunction(value) or isinstance(value, type):
                state[path, name] = value
            if isinstance(value, type) and value.__module__ == path:
                state |= {(path, name, key): member for key, member in vars(value).items()}
    registries = [ModelRegistry.models, custom_op.op_registry, custom_op.op_registry_oot, _ATTN_OVERRIDES]
    return state | {(index, key): value for index, registry in enumerate(registries) for key, value in registry.items()}


def changed_by(action):
    before, modules = state_of_vllm(), set(sys.modules)
    action()
    after = {key: value for key, value in state_of_vllm().items() if key[0] in modules or isinstance(key[0], int)}
    return {key[1:] for key in before.keys() | after.keys() if before.get(key) is not after.get(key)}


def test_installed_it_changes_nothing_and_enabled_only_two_functions_a_tower(monkeypatch):
    assert "vlkernels" in plugins.load_plugins_by_group("vllm.general_plugins")
    assert changed_by(plugins.load_general_plugins) == set()

    monkeypatch.setattr(plugins, "plugins_loaded", False)
    os.environ["VLKERNELS_ENABLE"] = "1"
    changed = changed_by(plugins.load_general_plugins)
    assert changed - {("AttentionBackendEnum", plugin.BACKEND_NAME), (AttentionBackendEnum[plugin.BACKEND_NAME],)} == {
        ("Qwen3_VisionTransformer", "forward"),
        ("Qwen2_5_VisionTransformer", "forward"),
        ("run_dp_sharded_mrope_vision_model",),
    }
    assert changed_by(entry.register) == changed_by(entry.enable) == set()


@pytest.mark.parametrize("name", ["VLKERNELS_ENABLE", "VLKERNELS_VISION_CHUNK"])
def test_a_bad_variable_is_refused_at_start_up(name):
    os.environ[name] = "-3"
    with pytest.raises(ValueError, match=name):
        plugins.load_general_plugins()


def test_an_untested_version_gets_a_warning(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "0.99.0")
    with pytest.warns(UserWarning, match=r"vllm 0\.99\.0 has not been tested"):
        entry.enable()


def test_a_refused_call_leaves_nothing_half_patched(monkeypatch):
    def refused(error, message, *arguments):
        with pytest.raises(error, match=message):
            entry.enable(*arguments)

    assert changed_by(lambda: refused(ValueError, "vision_chunk must be at least 1", 0)) == set()
    monkeypatch.delattr(qwen3_vl, "run_dp_sharded_mrope_vision_model")
    assert changed_by(lambda: refused(ImportError, r"run_dp_sharded.* that work are 0\.33")) == set()
    assert "VLKERNELS_ENABLE" not in os.environ


@pytest.fixture
def tower():
    model = small_model(processor())
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape) * ("norm" in name or "bias" in name)
    with one_rank(), torch.inference_mode():
        tower = new_tower(model.config)
        tower.load_state_dict(model.model.visual.state_dict())
        yield tower


def clips():
    inputs = prompt(video(6), video(2, 96, 160), image())
    pixels = torch.cat([inputs["pixel_values_videos"], inputs["pixel_values"]])
    return pixels, torch.cat([inputs["video_grid_thw"], inputs["image_grid_thw"]])


def test_the_fused_kernels_give_the_stock_towers_output(tower, monkeypatch):
    stock = tower(*clips())
    entry.enable(vision_chunk=50)
    monkeypatch.setattr(settings, "backend", "triton")
    for kernel in (add_layer_norm, rotary):
        monkeypatch.setattr(kernel, "forward", mock.Mock(wraps=kernel.forward))
    patches = record_rows(tower.merger)
    torch.testing.assert_close(tower(*clips()), stock, atol=2e-5, rtol=0)
    assert patches == [48, 24, 60, 24]
    assert add_layer_norm.forward.call_count == rotary.forward.call_count == 4 * len(tower.blocks)
    assert not any("forward" in vars(block) for block in tower.blocks)


def test_the_tower_with_windows_runs_in_chunks_and_matches_transformers():
    model = new_qwen2_5_vl_model("cpu")
    inputs = prompt(video(10, 84, 140), video(4, 56, 84), using=qwen2_5_vl_processor())  # with windows cut short
    pixels, grids = inputs["pixel_values_videos"], inputs["video_grid_thw"]
    entry.enable(vision_chunk=120)
    with one_rank(), torch.inference_mode():
        tower = new_tower(model.config)
        tower.load_weights(model.model.visual.state_dict().items())
        patches, expected = [], model.model.visual(pixels, grids).pooler_output
        tower.patch_embed.proj.register_forward_pre_hook(lambda _, args: patches.append(len(args[0])))
        torch.testing.assert_close(tower(pixels, grids.tolist()), expected, atol=1e-4, rtol=0)
    assert patches == [120, 120, 60 + 2 * 24]


def test_graph_metadata_and_tower_adapters_take_the_stock_call(tower):
    from vllm.config.lora import LoRAConfig
    from vllm.lora.utils import from_layer

    entry.enable(vision_chunk=1)
    (pixels, grids), patches = clips(), record_rows(tower.merger)
    tower(pixels, None, encoder_metadata=tower.prepare_encoder_metadata(grids.tolist()))
    tower.adapted = from_layer(tower.merger.linear_fc1, 1, LoRAConfig(lora_dtype=torch.float32), [])
    tower.adapted.set_mapping(SimpleNamespace())
    with pytest.warns(UserWarning, match="the tower is not chunked"):
        tower(pixels, grids)
    assert patches == [len(pixels)] * 2


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"sliding_window": 64}, "sliding windows"),
        ({"logits_soft_cap": 30.0}, "capped scores"),
        ({"head_size": 512}, "head size"),
    ],
)
def test_the_back_end_refuses_what_its_kernel_would_get_wrong(options, feature):
    install_stand_ins()
    entry.enable()
    backend = AttentionBackendEnum[plugin.BACKEND_NAME].get_class()
    assert not backend.supports_kv_cache_dtype("fp8")
    layer = {"head_size": 128, "alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": "auto"}
    with one_rank(), pytest.raises(ValueError, match=f"does not support .*{feature}"):
        backend.get_impl_cls()(num_heads=8, num_kv_heads=2, scale=1.0, **layer | options)

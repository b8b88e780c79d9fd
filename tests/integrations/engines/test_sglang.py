"""The plugin in SGLang's own loader and hook registry, on its own tower and processor. No server is started."""

import asyncio
import inspect
import os
import pickle
from unittest import mock

import pytest
import torch
from sglang.srt import plugins
from sglang.srt.configs.qwen3_5 import Qwen3_5VisionConfig
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.models.qwen2_5_vl import Qwen2_5_VisionTransformer
from sglang.srt.models.qwen3_vl import Qwen3VLMoeVisionModel
from sglang.srt.multimodal.processors.qwen_vl import QwenVLImageProcessor
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs

import vlkernels as vlk
from tests.integrations.engines.positions import engine_positions
from tests.support.models import new_qwen2_5_vl_model, processor, prompt, qwen2_5_vl_processor, record_rows, video
from tests.support.rollouts import generated_video, mixed_chat
from vlkernels.integrations import sglang as entry
from vlkernels.integrations.sglang import plugin
from vlkernels.models.small import small_model


def hooks_around_the_tower():
    forward, count = Qwen3VLMoeVisionModel.forward, 0
    while hasattr(forward, "__wrapped__"):
        forward, count = forward.__wrapped__, count + 1
    return count


@pytest.fixture(autouse=True)
def a_process_that_has_loaded_no_plugin(monkeypatch):
    HookRegistry.reset()
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setattr(plugin, "_vision_chunk", None)
    for kind in (Qwen3VLMoeVisionModel, Qwen2_5_VisionTransformer):
        monkeypatch.setattr(kind, "forward", inspect.unwrap(kind.forward))
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def server_args(tmp_path_factory):
    arguments = ServerArgs(
        model_path="dummy",
        mm_process_config={},
        device="cpu",
        mm_attention_backend="sdpa",
    )
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0))
    init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('store')}/file", 0, "gloo")
    initialize_model_parallel()
    return arguments


@pytest.fixture(scope="module", params=["Qwen3-VL", "Qwen3.5"])
def model(request):
    return small_model(processor(), recurrent=request.param == "Qwen3.5").eval()


@pytest.fixture
def tower(server_args, model):
    """SGLang's, with the weights of the Transformers model."""
    # Otherwise its rotary module imports a compiled op, which the tower never calls.
    with mock.patch("sglang.srt.layers.rotary_embedding.base._is_cpu", True):
        config = model.config.vision_config
        if model.config.model_type == "qwen3_5":  # SGLang reads the published config with a class of its own
            config = Qwen3_5VisionConfig(**config.to_dict() | {"deepstack_visual_indexes": []})
        tower = Qwen3VLMoeVisionModel(config)
    weights = {name.replace("attn.qkv.", "attn.qkv_proj."): w for name, w in model.model.visual.state_dict().items()}
    tower.load_state_dict(weights)
    return tower


@torch.no_grad()
def test_the_loader_chunks_the_tower_and_it_still_matches_transformers(tower, model):
    inputs = prompt(video(180), video(5, 96, 160))
    pixels, grids = inputs["pixel_values_videos"], inputs["video_grid_thw"]
    stock = tower(pixels, grid_thw=grids)
    os.environ.update(VLKERNELS_ENABLE="1", VLKERNELS_VISION_CHUNK="200")
    plugins.load_plugins()
    patches = record_rows(tower.patch_embed)
    chunked = tower(pixels, grid_thw=grids)
    assert patches == [8 * 24] * 11 + [2 * 24 + 2 * 60, 60]
    torch.testing.assert_close(chunked, stock, atol=1e-5, rtol=0)
    assert torch.equal(tower(pixels, grids.tolist()), chunked)
    expected = model.model.visual(pixels, grids)
    expected = torch.cat([expected.pooler_output, *getattr(expected, "deepstack_features", ())], dim=1)
    torch.testing.assert_close(chunked, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_positions_under_a_graph_are_those_of_transformers_by_default(tower, model, monkeypatch):
    """SGLang's eager tower has them anyway. No graph can be captured here, so its input stands for its output."""
    inputs, blocks = prompt(video(5, 96, 160)), []
    pixels, grids = inputs["pixel_values_videos"], inputs["video_grid_thw"]
    with model.model.visual.blocks[0].register_forward_pre_hook(lambda _, args: blocks.append(args[0])):
        model.model.visual(pixels, grids)
    monkeypatch.setenv("SGLANG_VIT_ENABLE_CUDA_GRAPH", "1")
    monkeypatch.setattr(tower, "forward_with_cuda_graph", lambda x, grid: tower._prepare_graph_inputs(x, grid)[0][::4])
    assert not torch.allclose(tower(pixels, grids), blocks[0][::4], atol=1e-3)
    entry.enable()
    plugins.load_plugins()
    torch.testing.assert_close(tower(pixels, grids), blocks[0][::4], atol=1e-5, rtol=0)


@torch.no_grad()
def test_the_tower_with_windows_runs_in_chunks_and_matches_transformers(server_args):
    model = new_qwen2_5_vl_model("cpu")
    tower = Qwen2_5_VisionTransformer(model.config.vision_config)
    weights = {name.replace("attn.qkv.", "attn.qkv_proj."): w for name, w in model.model.visual.state_dict().items()}
    for name in [name for name in weights if ".gate_proj." in name]:
        halves = weights.pop(name), weights.pop(name.replace("gate_", "up_"))
        weights[name.replace("gate_", "gate_up_")] = torch.cat(halves)
    tower.load_state_dict(weights)
    inputs = prompt(video(10, 84, 140), video(4, 56, 84), using=qwen2_5_vl_processor())  # with windows cut short
    pixels, grids = inputs["pixel_values_videos"], inputs["video_grid_thw"]
    entry.enable(vision_chunk=120)
    plugins.load_plugins()
    patches, expected = record_rows(tower.patch_embed), model.model.visual(pixels, grids).pooler_output
    torch.testing.assert_close(tower(pixels, grid_thw=grids), expected, atol=1e-4, rtol=0)
    assert patches == [120, 120, 60 + 2 * 24]


@pytest.mark.filterwarnings("ignore:.*other positions than vLLM")
def test_the_request_carries_the_rate_of_each_video_for_the_time_axis(server_args):
    model, using = new_qwen2_5_vl_model("cpu"), qwen2_5_vl_processor()
    slow = {"type": "video", "video": generated_video(12, 56, 84, fps=0.8)}
    trainer_prompt = vlk.chat_prompt(using, [*mixed_chat()[0], {"role": "user", "content": [slow]}])
    request = GenerateReqInput(**entry.video_request(using, trainer_prompt))
    request.normalize_batch_and_arguments()
    theirs = QwenVLImageProcessor(model.config, server_args, using, "default")
    result = asyncio.run(
        theirs.process_mm_data_async(image_data=request.image_data, input_text=request.input_ids, request_obj=request)
    )
    assert list(result.input_ids) == trainer_prompt["input_ids"][0].tolist()
    assert torch.equal(result.mrope_positions, engine_positions(model, trainer_prompt)[:, 0])
    pixels = torch.cat([item.feature for item in result.mm_items if item.is_video()])
    assert torch.equal(pixels, trainer_prompt["pixel_values_videos"].to(pixels.dtype))


@torch.no_grad()
def test_an_explicit_call_hooks_once_and_reaches_child_processes(tower):
    entry.enable(vision_chunk=48)
    plugins.load_plugins()
    assert (os.environ["VLKERNELS_ENABLE"], os.environ["VLKERNELS_VISION_CHUNK"]) == ("1", "48")
    assert hooks_around_the_tower() == 1
    patches, inputs = record_rows(tower.patch_embed), prompt(video(6))
    tower(inputs["pixel_values_videos"], inputs["video_grid_thw"])
    assert patches == [48, 24]


def test_installed_but_not_enabled_it_hooks_nothing():
    assert "vlkernels" in plugins.load_plugins_by_group(plugins.GENERAL_PLUGINS_GROUP)
    plugins.load_plugins()
    assert hooks_around_the_tower() == 0
    assert not any(HookRegistry._hooks.values())


@pytest.mark.parametrize("name", ["VLKERNELS_ENABLE", "VLKERNELS_VISION_CHUNK"])
def test_a_bad_variable_stops_the_process_although_the_loader_swallows_errors(name):
    os.environ[name] = "lots"
    with pytest.raises(SystemExit, match=name):
        plugins.load_plugins()


def test_a_missing_hook_names_the_versions_that_work(monkeypatch):
    monkeypatch.setattr(Qwen3VLMoeVisionModel, "forward", lambda self, pixels: None)
    os.environ["VLKERNELS_ENABLE"] = "1"
    with pytest.raises(SystemExit, match=r"Qwen3VLMoeVisionModel\.forward.*that work are .*1\.0"):
        plugins.load_plugins()
    assert not any(HookRegistry._hooks.values())


def test_sglangs_processor_takes_the_request_as_it_is(server_args, model):
    arguments = processor(), "What happens?", generated_video(9, 70, 150, fps=3.0)
    trainer_prompt = vlk.video_prompt(*arguments)
    request = GenerateReqInput(**pickle.loads(pickle.dumps(entry.video_request(*arguments))))
    request.normalize_batch_and_arguments()
    theirs = QwenVLImageProcessor(model.config, server_args, processor(), "default")
    result = asyncio.run(
        theirs.process_mm_data_async(image_data=None, input_text=request.input_ids, request_obj=request)
    )
    assert list(result.input_ids) == trainer_prompt["input_ids"][0].tolist()
    pixels = torch.cat([item.feature for item in result.mm_items])
    assert torch.equal(pixels, trainer_prompt["pixel_values_videos"].to(pixels.dtype))
    positions, _ = model.model.get_rope_index(**{k: v for k, v in trainer_prompt.items() if k != "pixel_values_videos"})
    assert torch.equal(result.mrope_positions, positions[:, 0])


@pytest.mark.parametrize("kinds", [("video", "image"), ("video",), ("image",)])
def test_sglangs_processor_takes_a_chat_prompt(kinds, server_args, model):
    parts = [part for message in mixed_chat()[0][::2] for part in message["content"] if part["type"] in kinds]
    trainer_prompt = vlk.chat_prompt(processor(), [{"role": "user", "content": parts}])
    request = GenerateReqInput(**entry.video_request(processor(), trainer_prompt))
    request.normalize_batch_and_arguments()
    theirs = QwenVLImageProcessor(model.config, server_args, processor(), "default")
    result = asyncio.run(
        theirs.process_mm_data_async(image_data=request.image_data, input_text=request.input_ids, request_obj=request)
    )
    assert list(result.input_ids) == trainer_prompt["input_ids"][0].tolist()
    for kind in kinds:
        pixels = torch.cat([item.feature for item in result.mm_items if item.modality.name.lower() == kind])
        name = "pixel_values_videos" if kind == "video" else "pixel_values"
        assert torch.equal(pixels, trainer_prompt[name].to(pixels.dtype))
    positions, _ = model.model.get_rope_index(**{k: v for k, v in trainer_prompt.items() if "pixel" not in k})
    assert torch.equal(result.mrope_positions, positions[:, 0])

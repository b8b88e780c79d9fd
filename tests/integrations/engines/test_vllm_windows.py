"""Qwen2.5-VL, whose tower attends in windows, at tensor parallelism 2 with the encoder in data-parallel mode."""

import os
import warnings
from copy import deepcopy
from unittest import mock

import pytest
import torch

import vlkernels as vlk
from tests.integrations.engines.positions import engine_positions
from tests.integrations.engines.vllm_engine import CHUNK, PAIR_PATCHES, QUESTION, engine_for, logprobs_of
from tests.support.models import new_qwen2_5_vl_model, qwen2_5_vl_processor
from tests.support.rollouts import generated_video, mixed_chat
from vlkernels.integrations import vllm as plugin

pytestmark = pytest.mark.filterwarnings("ignore:.*other positions than vLLM")


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLKERNELS_ENABLE="0"):
        plugin.enable(vision_chunk=CHUNK)
        options = {"tensor_parallel_size": 2, "mm_encoder_tp_mode": "data", "distributed_executor_backend": "mp"}
        options |= {"model": new_qwen2_5_vl_model("cpu"), "using": qwen2_5_vl_processor(), "skip_mm_profiling": True}
        with engine_for(tmp_path_factory.mktemp("windows"), **options) as engine:
            yield engine


def report_on(engine, prompt, output, **bounds):
    """Compare the engine's samples with their log-probs in a trainer that has `prompt`."""
    completions = [torch.tensor(sample.token_ids) for sample in output.outputs]
    scored = vlk.completion_logprobs(vlk.patch(deepcopy(engine.model)), [prompt], [completions])
    sampled = [list(map(logprobs_of, output.outputs))]
    return vlk.check_rollout(qwen2_5_vl_processor(), [prompt], [output.prompt_token_ids], scored, sampled, **bounds)


def test_two_ranks_share_180_frames_and_the_time_axis_follows_their_rate(engine, record_property):
    prompt = vlk.video_prompt(qwen2_5_vl_processor(), QUESTION, generated_video(180, 56, 84, fps=1.6))
    (output,), ranks = engine.generate([plugin.video_request(qwen2_5_vl_processor(), prompt)], n=2)
    assert [sum(seen["patches"]) / PAIR_PATCHES for seen in ranks] == [45, 45]
    assert max(patches for seen in ranks for patches in seen["patches"]) <= CHUNK
    report = report_on(engine, {**prompt, "position_ids": engine_positions(engine.model, prompt)}, output)
    record_property("error", report.max_gap)
    assert report.max_gap < 1e-4


def test_check_rollout_passes_or_blames_the_installed_transformers(engine):
    prompt = vlk.video_prompt(qwen2_5_vl_processor(), QUESTION, generated_video(20, 56, 84))
    (output,), _ = engine.generate([plugin.video_request(qwen2_5_vl_processor(), prompt)], n=1)
    stock, _ = engine.model.model.get_rope_index(**{name: v for name, v in prompt.items() if "pixel" not in name})
    agrees = torch.equal(stock, engine_positions(engine.model, prompt))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert report_on(engine, prompt, output, max_gap=1e-4).ok == agrees
    assert any("other positions than vLLM" in str(warning.message) for warning in caught) != agrees


def test_a_chat_prompt_with_several_videos_and_images(engine):
    prompt = vlk.chat_prompt(qwen2_5_vl_processor(), mixed_chat()[0])
    request = plugin.video_request(qwen2_5_vl_processor(), prompt)
    (output,), _ = engine.generate([request], n=1, tokens=2)
    assert report_on(engine, {**prompt, "position_ids": engine_positions(engine.model, prompt)}, output).max_gap < 1e-4

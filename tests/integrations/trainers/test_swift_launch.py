"""The documented launch, from its script and its clips to a resumed checkpoint."""

import json
import runpy
from collections import Counter
from pathlib import Path

import pytest

from instruments.hosts.resume_stand_ins import install_context_parallel_attention
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trainers.swift_launch import SCRIPT, launch, run_script, serving
from tests.support.ranks import run_ranks

ONE_RANK = {"tensor_model_parallel_size": 1, "context_parallel_size": 1, "vllm_tensor_parallel_size": 1}
FOUR_RANKS = {"vllm_tensor_parallel_size": 2}  # the script's own TP2 + SP + CP2


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    """Where the script ran with no argument, and its call of `megatron`."""
    folder = tmp_path_factory.mktemp("launch")
    result, words, environment = run_script(folder)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder, words, environment


def assert_engine_agrees(ranks, samples, record_property):
    prompts = [pair for seen in ranks for pair in seen["prompts"]]
    assert len(prompts) == samples and all(engine == trainer for engine, trainer in prompts)
    gaps = [(engine - trainer).abs().max().item() for engine, trainer in ranks[-1]["logprobs"]]
    assert len(gaps) == samples
    assert_small(dict(enumerate(gaps)), record_property)


@pytest.mark.parametrize(("ranks", "layout"), [(1, ONE_RANK), (4, FOUR_RANKS)], ids=["one rank", "TP2 SP CP2"])
def test_two_generations_and_a_checkpoint_that_resumes(script, files, tmp_path, ranks, layout, record_property):
    flags = layout | {"model": files["dense"], "output_dir": tmp_path / "first"}
    first = run_ranks(ranks, launch, *script, flags, check=False)
    assert_engine_agrees(first, 16, record_property)
    assert_uint8_and_shared(first[-1]["frames"])
    losses = first[-1]["losses"]
    assert len(losses) == 4 and all(abs(loss) > 1e-4 for loss in losses[1:])

    checkpoint = tmp_path / "first" / "checkpoint-2"
    assert (checkpoint / "adapter_model.safetensors").exists()
    flags |= {"output_dir": tmp_path / "again", "mcore_adapter": checkpoint, "finetune": False, "save_steps": 100}
    resumed = run_ranks(ranks, launch, *script, flags, check=False)
    assert resumed[-1]["losses"] == pytest.approx(losses[2:], abs=1e-6)

    folder, words, environment = script
    stock = [word for word in words if not word.endswith("vlkernels_swift.py")]
    environment = environment | {"VLKERNELS_ENABLE": "0"}
    resumed = run_ranks(ranks, launch, folder, stock, environment, flags, as_stock, check=False)
    assert resumed[-1]["losses"] == pytest.approx(losses[2:], abs=1e-6)


def assert_uint8_and_shared(frames):
    """The four requests of a group hand the engine one tensor."""
    assert frames and all(dtype == "torch.uint8" and contiguous for dtype, contiguous, _ in frames)
    assert all(count % 4 == 0 for count in Counter(address for *_, address in frames).values())


def as_stock(trainer):
    from qwen_vl_utils import vision_process

    assert type(trainer).__module__.startswith("swift.")
    install_context_parallel_attention()
    vision_process.FORCE_QWENVL_VIDEO_READER = "decord"


@pytest.fixture(scope="module")
def windows(script):
    """A dataset whose first row is a window of a clip, and whose second has two clips."""
    clips = script[0] / "build" / "swift-clips"
    first, second, third = map(json.loads, (clips / "train.jsonl").read_text().splitlines()[:3])
    first["chat_template_kwargs"] = {"video_start": 31.3, "video_end": 60}
    second |= {
        "messages": [{"role": "user", "content": "<video>or<video>?"}],
        "videos": first["videos"] + third["videos"],
    }
    (clips / "windows.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(second)}\n")
    return {"dataset": clips / "windows.jsonl", "save_steps": 100}


def test_a_colocated_engine_gets_uint8_and_a_window_is_scored_as_sampled(
    script, windows, files, tmp_path, record_property
):
    flags = ONE_RANK | windows | {"model": files["dense"], "output_dir": tmp_path}
    (seen,) = run_ranks(1, launch, *script, flags, check=False)
    assert_engine_agrees([seen], 8, record_property)
    assert_uint8_and_shared(seen["frames"])


def test_server_mode_and_a_server_that_sizes_frames_otherwise(script, windows, files, tmp_path, record_property):
    with serving(tmp_path, files["dense"], script[2]) as (port, frames):
        flags = ONE_RANK | windows | {"model": files["dense"], "output_dir": tmp_path, "vllm_mode": "server"}
        flags |= {"vllm_server_host": "127.0.0.1", "vllm_server_port": port}
        (seen,) = run_ranks(1, launch, *script, flags, check=False)
        assert_engine_agrees([seen], 8, record_property)
        assert_uint8_and_shared(frames())
        with pytest.raises(AssertionError, match=r"clip000\.mp4.* the frame size differs.*Start `swift rollout` with"):
            run_ranks(1, launch, *script, flags, with_smaller_frames, check=False)


def with_smaller_frames(_):
    from qwen_vl_utils import vision_process

    vision_process.VIDEO_MAX_TOKEN_NUM = 4


def test_the_script_keeps_the_plugin_beside_the_users_own(tmp_path):
    own = ["--external_plugins", "my reward.py", "b.py", "--dataset=mine.jsonl", "--reward_funcs", "mine"]
    _, words, _ = run_script(tmp_path, *own)
    assert words.count("--external_plugins") == 1 and words[-3:] == own[-3:] and not (tmp_path / "build").exists()
    assert [Path(word).name for word in words[2:6]] == ["vlkernels_swift.py", "swift_reward.py", *own[1:3]]


def test_without_transformer_engine_the_script_stops_with_the_cure(tmp_path):
    result, words, _ = run_script(tmp_path, transformer_engine=False)
    assert result.returncode == 1 and words is None and not result.stderr
    assert "transformer-engine is missing" in result.stdout and "--no-build-isolation" in result.stdout


def test_the_reward_wants_the_right_direction_alone():
    reward = runpy.run_path(str(SCRIPT.with_name("swift_reward.py")))["Direction"]()
    assert reward(["Up.", "It moves upward", "up or down", "cup", "left"], solution=["up"] * 5) == [1, 1, 0, 0, 0]

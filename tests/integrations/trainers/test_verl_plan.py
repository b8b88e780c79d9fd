"""The commands of `vlkernels plan` under verl's own trainer, parser, checks, reward loader and reading of a row."""

import instruments.hosts.verl_environment  # noqa: F401

# isort: split
import asyncio
from dataclasses import fields

import pandas as pd
import pytest
from hydra import compose, initialize_config_module
from megatron.bridge.models.qwen_vl.qwen3_vl_provider import Qwen3VLMoEModelProvider
from megatron.bridge.peft.utils import create_peft
from megatron.core.optimizer import OptimizerConfig
from omegaconf import OmegaConf
from PIL import Image
from torch import nn
from verl.trainer.ppo.reward import get_custom_reward_fn
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.utils.tokenizer import build_multimodal_processor_inputs

from instruments.hosts.verl_run import save_model
from tests.integrations.trainers.verl_launch import RANKS, launch
from tests.support.planned_commands import described_row, planned, words_of
from vlkernels.models.small import small_processor


def configured(arguments):
    report, command = planned(arguments)
    words = words_of(command)
    assert words[:3] == ["python3", "-m", "verl.trainer.main_ppo"]
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", words[3:])
    assert (need_reference_policy(config), need_critic(config)) == ("--beta" in arguments, False)
    # Under vLLM's name the check of a LoRA rank imports it, and this environment has none.
    without_vllm = OmegaConf.merge(config, {"actor_rollout_ref": {"rollout": {"name": "sglang"}}})
    validate_config(without_vllm, use_reference_policy=need_reference_policy(config), use_critic=False)
    assert config.actor_rollout_ref.actor.optim.lr == (1e-5 if "--lora-rank" in arguments else 1e-6)
    if "--beta" in arguments:
        roles, engine = config.actor_rollout_ref, "megatron" if "megatron" in arguments else "fsdp_config"
        sizes = [name for name in roles.actor[engine] if name.endswith("parallel_size")]
        assert sizes and [roles.ref[engine][name] for name in sizes] == [roles.actor[engine][name] for name in sizes]
    rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    assert rollout.prompt_length >= report["prompt_tokens"]
    assert rollout.prompt_length + rollout.response_length <= rollout.max_model_len
    return report, command, config


def test_the_command_trains(tmp_path):
    sizes = f"--gpus {RANKS} --cp {RANKS} --group 4 --completion-tokens 8 --frames 4 --resolution 96x64"
    _, command = planned(f"--trainer verl --model {save_model(tmp_path / 'model')} {sizes} --beta 0.01")
    file, row = described_row(command)
    Image.new("RGB", (96, 64)).save(frame := str(tmp_path / "frame.png"))
    row["videos"][0]["video"] = [frame] * 4  # no video reader is installed
    pd.DataFrame([row] * RANKS).to_parquet(tmp_path / file)
    seen, output = launch(tmp_path, command, steps=1)
    assert "8 rows run as 1 pack, each over 2 context-parallel ranks" in output
    assert "prompts are not shared" not in output and sum(seen["passes"]) == 2 * RANKS  # the reference and the update
    assert seen["metrics"][0]["actor/lr"] == 1e-6 and seen["metrics"][0]["actor/kl_coef"] == pytest.approx(0.01)


@pytest.mark.parametrize(
    "arguments",
    [
        "--model 8B --lora-rank 32 --offload --gpus 16 --steps-per-generation 2",
        "--model Qwen3.5-2B --images 2 --turns 3 --engine-share 0.3 --recompute none",
        "--model Qwen3-8B --prompt-tokens 2k --stock",
        "--model Qwen2.5-VL-7B --lora-rank 8 --frames 16 --beta 0.01",
        "--model 8B --cp 4 --beta 0.01",
    ],
)
def test_on_fsdp2(arguments):
    report, _, config = configured(f"--trainer verl --dataset 'my rows, all=1.parquet' {arguments}")
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    assert (actor.engine.strategy, config.data.train_files) == ("fsdp2", "my rows, all=1.parquet")
    assert actor.engine.ulysses_sequence_parallel_size == report["layouts"][0]["cp"]
    assert actor.ppo_mini_batch_size * config.actor_rollout_ref.rollout.n == report["global_batch"]
    reward = get_custom_reward_fn(config)
    assert [reward(data_source="", solution_str=text, ground_truth="Left") for text in ("left.", "up")] == [1, 0]


@pytest.mark.parametrize(
    "arguments", ["--lora-rank 8 --beta 0.01", "--lora-rank 8 --train-tower", "--offload --recompute none"]
)
def test_on_megatron(arguments):
    _, _, config = configured(f"--trainer verl-megatron --model 30B-A3B --gpus 32 --tp 2 --cp 4 --ep 8 {arguments}")
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    engine, frozen = actor.engine, "--train-tower" not in arguments
    sizes = engine.tensor_model_parallel_size, engine.context_parallel_size, engine.expert_model_parallel_size
    assert (engine.strategy, sizes) == ("megatron", (2, 4, 8))
    overrides = engine.override_transformer_config
    assert {*overrides} <= {field.name for field in fields(Qwen3VLMoEModelProvider)}
    assert (overrides["freeze_language_model"], overrides["freeze_vision_model"]) == (False, frozen)
    assert {*actor.optim.override_optimizer_config} <= {field.name for field in fields(OptimizerConfig)}
    if lora := create_peft(OmegaConf.to_container(config.actor_rollout_ref.model.lora)):
        places = (f"{part}.decoder.layers.0.mlp" for part in ("language_model", "vision_model"))
        assert [bool(lora.match(nn.Identity(), "linear_fc1", place)) for place in places] == [True, not frozen]


def test_a_row_as_it_is_described_gives_the_planned_patches(tmp_path, monkeypatch):
    report, command, config = configured("--trainer verl --model 2B --frames 4 --images 1 --resolution 700x400")
    file, row = described_row(command)
    Image.new("RGB", (700, 400)).save(frame := str(tmp_path / "frame.png"))
    row["images"][0]["image"], row["videos"][0]["video"] = frame, [frame] * 4  # no video reader is installed
    pd.DataFrame([row]).to_parquet(tmp_path / file)
    processor = small_processor()
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (read,) = RLHFDataset(str(tmp_path / file), processor.tokenizer, config.data, processor)
    assert (config.data.train_files, read["reward_model"]["ground_truth"]) == (file, "left")
    images, videos = asyncio.run(
        RLHFDataset.process_vision_info(read["raw_prompt"], config.data.image_patch_size, config.data)
    )
    processor.video_processor.size["longest_edge"] = 65_536  # a clip's budget, which must not apply
    inputs = build_multimodal_processor_inputs(
        processor,
        text=["<|vision_start|><|video_pad|><|vision_end|><|image_pad|>"],
        images=images,
        videos=videos,
        mm_processor_kwargs=config.data.mm_processor_kwargs,
    )
    assert len(inputs["pixel_values_videos"]) + len(inputs["pixel_values"]) == report["patches"]

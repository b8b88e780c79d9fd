"""The quickstart, the launch script and learning, each with real sampling on generated clips."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import trl
from safetensors.torch import load_file

from instruments.hosts.trl_run import QUIET, save_clip, save_model
from tests.support.processes import ROOT, clean_environment
from vlkernels.integrations.rewards import answer_reward
from vlkernels.integrations.trl import GRPOTrainer
from vlkernels.models.small import small_model, small_processor

COLOURS = {"r": (255, 0, 0), "g": (0, 255, 0), "b": (0, 0, 255)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Clips by colour, and under a hub name a random model that answers with one of the three letters."""
    folder, processor = tmp_path_factory.mktemp("examples"), small_processor()
    model = small_model(processor, 64, num_hidden_layers=3)
    model.get_input_embeddings().weight.data[:, 0] = 4  # a constant channel, which stands in for a bias
    model.lm_head.weight.data.zero_()[processor.tokenizer.convert_tokens_to_ids(list(COLOURS)), 0] = 6
    save_model(folder / "Qwen/Qwen3-VL-2B-Instruct", model)
    for seed, letter in enumerate(COLOURS):
        save_clip(folder / "clips" / letter / "0.mp4", 4, seed=seed, colour=COLOURS[letter])
    return folder


def assert_trained(adapters):
    assert all(weight.any() for name, weight in load_file(adapters).items() if "lora_B" in name)


def test_the_quickstart_as_it_is(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    assert "vlkernels is on in TRL's GRPOTrainer: 16 rows run as 1 pack" in capsys.readouterr().out
    assert_trained(folder / "output/checkpoint-9/adapter_model.safetensors")


def test_the_launch_script(folder, tmp_path):
    for seed, letter in enumerate(COLOURS):
        save_clip(tmp_path / "data" / f"{letter}.mp4", 4, seed=seed, colour=COLOURS[letter])
    rows = [{"file_name": f"{letter}.mp4", "prompt": "Colour?", "solution": letter} for letter in COLOURS]
    (tmp_path / "data/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = clean_environment(GPUS="2", MASTER_PORT=port, PATH=path, HF_HOME=str(tmp_path / "hf"))
    flags = "--cp_size 2 --use_cpu --ddp_backend gloo --max_steps 1 --max_completion_length 1 --activation_budget 1GiB"
    command = [ROOT / "examples/trl_grpo.sh", folder / "Qwen/Qwen3-VL-2B-Instruct", "data", *flags.split()]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("16 rows run as 1 pack, each over 2 context-parallel ranks") == 1
    assert_trained(tmp_path / "output/adapter_model.safetensors")


def test_the_reward_rises(folder, tmp_path, record_property):
    """Each clip is seen once, and a policy that does not look at it is right a third of the time."""
    steps, letters = 24, list(COLOURS)
    rows = [
        {"prompt": "Colour?", "solution": letter, "video": save_clip(tmp_path / f"{seed}.mp4", 2, (64, 64), seed, rgb)}
        for seed, (letter, rgb) in enumerate([(letter, COLOURS[letter]) for letter in letters * steps])
    ]
    sizes = {"num_generations": 16, "per_device_train_batch_size": 48, "max_completion_length": 1}
    schedule = {"learning_rate": 3e-3, "num_train_epochs": 1, "logging_steps": 1, "shuffle_dataset": False}
    schedule["lr_scheduler_type"] = "constant"
    args = trl.GRPOConfig(str(tmp_path), activation_checkpointing=False, **sizes, **schedule, **QUIET)
    model = str(folder / "Qwen/Qwen3-VL-2B-Instruct")
    trainer = GRPOTrainer(model, answer_reward, args, datasets.Dataset.from_list(rows), freeze_tower=True)
    trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history[:steps]]
    record_property("rewards", (np.mean(rewards[:3]), np.mean(rewards[-5:])))
    assert np.mean(rewards[:3]) < 0.5
    assert np.mean(rewards[-5:]) > 0.8, rewards

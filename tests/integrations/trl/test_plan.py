"""The commands of `vlkernels plan`, as they are printed, in a folder that holds only a dataset."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trl
from safetensors.torch import load_file
from trl.scripts.grpo import make_parser

from instruments.hosts.trl_run import save_clip, save_model
from tests.support.planned_commands import described_row, planned, words_of
from tests.support.processes import clean_environment
from vlkernels.integrations.trl.__main__ import VlkernelsArguments


def test_the_command_trains(tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=3)
    sizes = "--gpus 2 --cp 2 --group 2 --completion-tokens 2 --duration 2 --max-pixels 4096 --activation-budget 1"
    _, command = planned(f"--trainer trl --model {model} --lora-rank 4 {sizes} --beta 0.04 --prompts-per-video 2")
    file, row = described_row(command)
    assert "Relative paths start in that file's folder" in command
    save_clip((tmp_path / file).parent / row["videos"][0], 4)
    (tmp_path / file).write_text(f"{json.dumps(row)}\n" * 4)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-ec", f"{command} --use_cpu --ddp_backend gloo --max_steps 1 --report_to none"],
        cwd=tmp_path,
        env=clean_environment(PATH=path, HF_HOME=str(tmp_path / "hf"), PET_LOCAL_ADDR="127.0.0.1"),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert "8 rows run as 1 pack, each over 2 context-parallel ranks" in result.stdout
    assert "rewards/answer_reward/mean" in result.stdout
    assert len(load_file(tmp_path / "output/adapter_model.safetensors")) == 3 * 7 * 2


@pytest.mark.parametrize(
    "arguments",
    [
        "--model 30B-A3B --gpus 32 --train-tower --offload --engine-share 0.3 --engine-sleeps --steps-per-generation 2",
        "--model 2B --lora-rank 8 --ddp",
        "--model Qwen3.5-4B --lora-rank 8 --images 2 --recompute none",
        "--model Qwen3-8B --lora-rank 8 --prompt-tokens 2k --stock",
    ],
)
def test_trls_parser_takes_the_flags(arguments):
    report, command = planned(f"--trainer trl {arguments}")
    words, kinds = words_of(command), [*make_parser().dataclass_types, *[VlkernelsArguments] * report["vlkernels"]]
    _, config, _, _, *ours = trl.TrlParser(kinds).parse_args_and_config([*words[words.index("-m") + 2 :], "--use_cpu"])
    gpus = report["layouts"][0]["cp"] * report["layouts"][0]["dp"]
    assert config.per_device_train_batch_size * config.gradient_accumulation_steps * gpus == report["global_batch"]
    assert bool(config.fsdp) != report["layouts"][0]["ddp"]
    assert config.learning_rate == (1e-5 if "--lora-rank" in arguments else 1e-6)
    assert config.activation_checkpointing == ("none" not in arguments)
    assert [one.cp_size for one in ours] == [report["layouts"][0]["cp"]] * report["vlkernels"]

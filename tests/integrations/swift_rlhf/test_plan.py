"""The `swift rlhf` command of `vlkernels plan`, on the row that it describes, beside a real vLLM."""

from tests.integrations.swift_rlhf.runs import Run, trainer_for

# isort: split
import json
import os

from torch.utils._python_dispatch import _disable_current_modes

from tests.support.planned_commands import described_row, exported, flags_of, planned, words_of
from tests.support.ranks import run_ranks
from vlkernels.cli.workload import write_sample_video


@_disable_current_modes()
def _train(_, folder, command):
    from instruments.hosts import vllm_stand_ins

    vllm_stand_ins.install()
    os.chdir(folder)
    os.environ.update(exported(command))
    flags = flags_of(command)
    engine = json.dumps(json.loads(flags["vllm_engine_kwargs"]) | vllm_stand_ins.ENGINE_OPTIONS)
    flags |= {"torch_dtype": "float32", "vllm_engine_kwargs": engine, "vllm_enforce_eager": True}  # for a CPU
    trainer = trainer_for(folder, True, None, run := Run(), **flags)
    trainer.train()
    return type(trainer).__module__, run.logs[0]


def test_the_command_trains(files, tmp_path):
    sizes = "--gpus 1 --group 4 --completion-tokens 4 --frames 8 --max-pixels 8192 --engine-share 0.3 --ddp"
    _, command = planned(f"--trainer swift-rlhf --model {files['dense']} --lora-rank 4 {sizes}")
    assert words_of(command)[:4] == ["swift", "rlhf", "--external_plugins", "$(vlkernels plugin-path swift)"]
    file, row = described_row(command)
    (tmp_path / row["videos"][0]).parent.mkdir()
    write_sample_video(tmp_path / row["videos"][0], 8)
    (tmp_path / file).write_text(f"{json.dumps(row)}\n")
    ((module, log),) = run_ranks(1, _train, tmp_path, command, check=False)
    assert module.startswith("vlkernels.") and log["learning_rate"] == 1e-5
    assert any(name.startswith("rewards/") and "answer" in name.lower() for name in log)

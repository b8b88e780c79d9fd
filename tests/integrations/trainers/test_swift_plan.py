"""The `megatron rlhf` command of `vlkernels plan`, on the row that it describes, beside a real vLLM."""

from tests.integrations.trainers.swift_launch import FRAMES, SCALED_DOWN, launch

# isort: split
import json

from tests.support.planned_commands import described_row, exported, flags_of, planned, words_of
from tests.support.ranks import run_ranks
from vlkernels.cli.plugins import plugin_path
from vlkernels.cli.workload import write_sample_video


def test_the_command_trains(files, tmp_path):
    sizes = f"--gpus 1 --group 4 --completion-tokens 6 --frames {FRAMES} --max-pixels 8192 --engine-share 0.3"
    _, command = planned(f"--model {files['dense']} --lora-rank 4 --steps-per-generation 2 {sizes}")
    file, row = described_row(command)
    (tmp_path / row["videos"][0]).parent.mkdir()
    write_sample_video(tmp_path / row["videos"][0], FRAMES)
    (tmp_path / file).write_text(f"{json.dumps(row)}\n" * 2)

    _, *words = (
        word.replace("$(vlkernels plugin-path swift)", str(plugin_path("swift"))) for word in words_of(command)
    )
    as_printed = {
        name: value for name, value in flags_of(command).items() if name in SCALED_DOWN.keys() - {"torch_dtype"}
    }
    assert {"dataset", "reward_funcs", "lr"} <= as_printed.keys()
    flags = as_printed | {"model": files["dense"], "output_dir": tmp_path / "output"}
    (seen,) = run_ranks(1, launch, tmp_path, words, exported(command), flags, check=False)
    assert len(seen["losses"]) == 2 and len(seen["prompts"]) == 8
    assert all(engine == trainer for engine, trainer in seen["prompts"])
    assert (tmp_path / "output/checkpoint-2/adapter_model.safetensors").exists()

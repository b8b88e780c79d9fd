"""The example's launch line: verl's own trainer loop on a local Ray, for two steps, with the switch on and off."""

import instruments.hosts.verl_environment  # noqa: F401

# isort: split
import shlex

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from instruments.hosts.verl_run import save_model, save_qwen2_5_vl
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trainers.verl_launch import RANKS, flattened, launch
from tests.support.processes import ROOT

STEPS, PROMPTS, GROUP, PATCHES = 2, 3, 4, 2 * 4 * 6  # three groups on two ranks, so that one is split
UNSTEADY = ("perf/", "actor/perf/", "timing", "global_seqlen/")


def save_inputs(folder, save):
    random, rows = np.random.default_rng(0), []
    for clip in range(STEPS * PROMPTS):
        frames = [str(folder / f"clip{clip}-{frame}.png") for frame in range(4)]
        for path in frames:
            Image.fromarray(random.integers(256, size=(64, 96, 3), dtype=np.uint8)).save(path)
        row = {
            "prompt": [{"role": "user", "content": f"<video>What happens in number {clip}?"}],
            "data_source": "clips",
        }
        row["videos"] = [{"video": frames, "resized_height": 64, "resized_width": 96, "sample_fps": 0.5}]
        rows.append(row | {"reward_model": {"ground_truth": "a"}, "extra_info": {"index": clip}})
    pd.DataFrame(rows).to_parquet(folder / "clips.parquet")
    (folder / "reward.py").write_text(
        "def compute_score(solution_str, **_):\n    return sum(solution_str.encode()) % 7\n"
    )
    return {"MODEL": save(folder / "model"), "DATA": f"{folder}/clips.parquet", "REWARD": f"{folder}/reward.py"}


def launch_example(folder, inputs, switch, flags):
    sizes = {
        "data": {"train_batch_size": PROMPTS},
        "actor_rollout_ref.actor": {"ppo_mini_batch_size": PROMPTS, "optim.lr": 1e-3},
        "actor_rollout_ref.actor.fsdp_config": {"ulysses_sequence_parallel_size": 1},
        "actor_rollout_ref.rollout": {"n": GROUP},
        "trainer": {"n_gpus_per_node": RANKS},
    }
    script = shlex.quote(str(ROOT / "examples/verl_grpo_video.sh"))
    return launch(folder, script, STEPS, [*flattened(sizes), *flags], VLKERNELS_ENABLE=switch, **inputs)


def test_two_steps(tmp_path, record_property):
    compare(tmp_path, save_model, [], record_property)


@pytest.mark.slow
def test_qwen2_5_vl(tmp_path, record_property):
    padded = "actor_rollout_ref.model.use_remove_padding=False"  # or verl's own attention needs flash-attn
    compare(tmp_path, save_qwen2_5_vl, [padded], record_property)


def compare(tmp_path, save, flags, record_property):
    inputs, videos = save_inputs(tmp_path, save), STEPS * PROMPTS
    on, output = launch_example(tmp_path, inputs, "1", flags)
    assert output.count("vlkernels is on in verl's FSDP2 engine: 6 rows run as 2 packs") == 1
    assert sum(on["decoded"]) == videos and sum(on["processed"]) == 2 * videos  # for the rollout, and for training
    assert sum(on["videos received"]) == videos
    assert sum(on["passes"]) == 2 * STEPS * RANKS  # the reference and the update
    assert sum(on["patches"]) == (videos + STEPS) * PATCHES  # the group that is split is encoded on both ranks

    off, output = launch_example(tmp_path, inputs, "", flags)
    assert "vlkernels:" not in output and "vlkernels is" not in output
    assert sum(off["decoded"]) == sum(off["videos received"]) == GROUP * videos
    assert sum(off["processed"]) == 3 * GROUP * videos and sum(off["passes"]) == 3 * STEPS * RANKS

    errors = {}
    for step, (got, wanted) in enumerate(zip(on["metrics"], off["metrics"], strict=True)):
        assert got.keys() == wanted.keys() and wanted["actor/grad_norm"] > 0
        steady = [name for name in wanted if not name.startswith(UNSTEADY)]
        errors |= {f"{step} {name}": abs(got[name] - wanted[name]) / max(abs(wanted[name]), 1) for name in steady}
    assert off["metrics"][1]["actor/kl_loss"] > 1e-3  # so the first step moved the policy
    assert_small(errors, record_property)

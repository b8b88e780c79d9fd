"""The example's launch line: verl's own trainer loop on a local Ray, for two steps, with the switch on and off."""

import instruments.hosts.verl_environment  # noqa: F401

# isort: split
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from instruments.hosts.verl_run import save_model, save_qwen2_5_vl
from tests.integrations.trainers.comparing import assert_small
from tests.support.processes import ROOT, clean_environment

STEPS, PROMPTS, GROUP, RANKS, PATCHES = 2, 3, 4, 2, 2 * 4 * 6  # three groups on two ranks, so that one is split
UNSTEADY = ("perf/", "actor/perf/", "timing", "global_seqlen/")
ONLY_LOOPBACK = """
import os, socket, sys

HERE = (None, "", "0.0.0.0", "::", "127.0.0.1", "::1", "localhost", socket.gethostname())

def guard(event, arguments):
    is_connect = event == "socket.connect" and isinstance(arguments[1], tuple)
    host = arguments[1][0] if is_connect else arguments[0] if event == "socket.getaddrinfo" else None
    if host not in HERE:
        print(f'["left loopback", "{host}"]', file=open(os.environ["VERL_EVENTS"], "a"), flush=True)
        raise OSError(f"the test keeps to loopback, and {host} is not on it")

sys.addaudithook(guard)
"""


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
    (folder / "sitecustomize.py").write_text(ONLY_LOOPBACK)
    return {"MODEL": save(folder / "model"), "DATA": f"{folder}/clips.parquet", "REWARD": f"{folder}/reward.py"}


def launch(folder, inputs, switch, flags):
    settings = {
        "data": {"train_batch_size": PROMPTS, "shuffle": False, "dataloader_num_workers": 0},
        "+actor_rollout_ref.model.override_config": {"attn_implementation": "sdpa"},
        "actor_rollout_ref.actor": {"ppo_mini_batch_size": PROMPTS, "optim.lr": 1e-3},
        "actor_rollout_ref.actor.fsdp_config": {"ulysses_sequence_parallel_size": 1},
        "+actor_rollout_ref.actor.fsdp_config.mixed_precision": {"param_dtype": "fp32"},
        "actor_rollout_ref.rollout": {"name": "given", "n": GROUP, "agent.num_workers": 1, "calculate_log_probs": True},
        "reward": {"num_workers": 1},
        "transfer_queue.backend.SimpleStorage": {"num_data_storage_units": 1},
        "trainer": {"n_gpus_per_node": RANKS, "device": "cpu", "total_training_steps": STEPS},
    }
    events = folder / f"events{switch}"
    environment = inputs | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}{os.pathsep}{folder}",
        "VLKERNELS_ENABLE": switch,
        "VERL_USE_EXTERNAL_MODULES": "instruments.hosts.verl_on_ray",
        "VERL_EVENTS": str(events),
        "HF_DATASETS_CACHE": str(folder / "datasets"),
        "RAY_enable_worker_prestart": "0",
        "RAY_worker_niceness": "0",  # or the other tests that run beside this one starve it
    }
    with tempfile.TemporaryDirectory() as short:  # the path of a Unix socket has at most 107 bytes
        ray = {"address": "local", "include_dashboard": False, "num_cpus": 16, "num_gpus": RANKS, "_temp_dir": short}
        settings["++ray_kwargs.ray_init"] = ray | {"object_store_memory": 2**28}
        overrides = [f"{part}.{name}={value}" for part, values in settings.items() for name, value in values.items()]
        result = subprocess.run(
            [ROOT / "examples/verl_grpo_video.sh", *overrides, *flags],
            cwd=folder,
            env=clean_environment(**environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
    (folder / f"output{switch}").write_text(result.stdout)
    assert result.returncode == 0, result.stdout[-6000:]
    seen = defaultdict(list)
    for kind, value in map(json.loads, events.read_text().splitlines()):
        seen[kind].append(value)
    assert not seen["left loopback"] and len(seen["metrics"]) == STEPS
    return seen, result.stdout


def test_two_steps(tmp_path, record_property):
    compare(tmp_path, save_model, [], record_property)


@pytest.mark.slow
def test_qwen2_5_vl(tmp_path, record_property):
    padded = "actor_rollout_ref.model.use_remove_padding=False"  # or verl's own attention needs flash-attn
    compare(tmp_path, save_qwen2_5_vl, [padded], record_property)


def compare(tmp_path, save, flags, record_property):
    inputs, videos = save_inputs(tmp_path, save), STEPS * PROMPTS
    on, output = launch(tmp_path, inputs, "1", flags)
    assert output.count("vlkernels is on in verl's FSDP2 engine: 6 rows run as 2 packs") == 1
    assert sum(on["decoded"]) == videos and sum(on["processed"]) == 2 * videos  # for the rollout, and for training
    assert sum(on["videos received"]) == videos
    assert sum(on["passes"]) == 2 * STEPS * RANKS  # the reference and the update
    assert sum(on["patches"]) == (videos + STEPS) * PATCHES  # the group that is split is encoded on both ranks

    off, output = launch(tmp_path, inputs, "", flags)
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

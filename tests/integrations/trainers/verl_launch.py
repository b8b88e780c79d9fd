"""A shell line that starts verl's own trainer, run on a local Ray with CPU workers and given completions."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.support.processes import ROOT, clean_environment

RANKS = 2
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


def launch(folder, command, steps, overrides=(), **variables):
    """Add to `command` what a CPU needs. Returns the events of `verl_on_ray` by kind, and the output."""
    settings = {
        "data": {"shuffle": False, "dataloader_num_workers": 0},
        "+actor_rollout_ref.model.override_config": {"attn_implementation": "sdpa"},
        "+actor_rollout_ref.actor.fsdp_config.mixed_precision": {"param_dtype": "fp32"},
        "actor_rollout_ref.rollout": {"name": "given", "agent.num_workers": 1, "calculate_log_probs": True},
        "reward": {"num_workers": 1},
        "transfer_queue.backend.SimpleStorage": {"num_data_storage_units": 1},
        "trainer": {"device": "cpu", "total_training_steps": steps},
    }
    (folder / "sitecustomize.py").write_text(ONLY_LOOPBACK)
    (events := folder / "events").write_text("")
    environment = variables | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}{os.pathsep}{folder}",
        "VERL_USE_EXTERNAL_MODULES": "instruments.hosts.verl_on_ray",
        "VERL_EVENTS": str(events),
        "HF_DATASETS_CACHE": str(folder / "datasets"),
        "RAY_enable_worker_prestart": "0",
        "RAY_worker_niceness": "0",  # or the other tests that run beside this one starve it
    }
    with tempfile.TemporaryDirectory() as short:  # the path of a Unix socket has at most 107 bytes
        ray = {"address": "local", "include_dashboard": False, "num_cpus": 16, "num_gpus": RANKS, "_temp_dir": short}
        settings["++ray_kwargs.ray_init"] = ray | {"object_store_memory": 2**28}
        result = subprocess.run(
            ["bash", "-ec", f"{command} {shlex.join([*flattened(settings), *overrides])}"],
            cwd=folder,
            env=clean_environment(**environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
    assert result.returncode == 0, result.stdout[-6000:]
    seen = defaultdict(list)
    for kind, value in map(json.loads, events.read_text().splitlines()):
        seen[kind].append(value)
    assert not seen["left loopback"] and len(seen["metrics"]) == steps
    return seen, result.stdout


def flattened(settings):
    return [f"{part}.{name}={value}" for part, values in settings.items() for name, value in values.items()]

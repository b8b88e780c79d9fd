"""The demo and the example, run as a user runs them."""

import json
import re
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.models import new_model, processor
from tests.support.processes import ROOT, clean_environment, run
from vlkernels.cli.main import main
from vlkernels.cli.workload import write_sample_video

SMALL = ("--frames", "6", "--group", "3")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model folder and a video."""
    folder = tmp_path_factory.mktemp("model")
    new_model().save_pretrained(folder)
    processor().save_pretrained(folder)
    return str(folder), str(write_sample_video(folder / "clip.mp4", 9))


def torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return (
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )


def on_cpu(*arguments):
    result = run(*arguments, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_demo_table(capsys):
    assert main(["demo", *SMALL]) == 0
    shown = capsys.readouterr()
    assert all(
        words in shown.out
        for words in ("Attention", "Tokens", "Time", "Peak memory", "log-prob error", "weights, completions")
    )
    assert "3 of 3" in shown.err


def test_demo_on_a_saved_model_and_a_video(saved, capsys):
    assert main(["demo", "--model", saved[0], "--video", saved[1], "--group", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["frames"], report["random_weights"]) == (9, False)
    assert report["max_logprob_error"] < (1e-4 if report["dtype"] == "float32" else 0.2)
    assert report["patched"]["peak_bytes"] > 0


@pytest.mark.slow
def test_demo_on_the_interpreted_triton_kernels(saved, tmp_path):
    flags = (
        "--backend",
        "triton",
        "--video",
        saved[1],
        "--frames",
        "8",
        "--max-pixels",
        "16384",
        "--group",
        "3",
        "--json",
    )
    environment = {"CUDA_VISIBLE_DEVICES": "", "VLKERNELS_CACHE_DIR": str(tmp_path)}
    result = run("-m", "vlkernels", "demo", *flags, **environment)
    assert result.returncode == 0, result.stderr
    print(report := json.loads(result.stdout))
    ops = "attention", "add_layer_norm", "gelu", "logprob", "norm_rotary", "place_rows", "rotary"
    assert report["kernels"] == dict.fromkeys((*ops, "rms_norm", "swiglu"), "triton")
    assert max(report["max_logprob_error"], report["max_gradient_error"]) < 1e-3


def test_demo_names_the_kernel_that_served_in_place_of_a_failed_one(monkeypatch, capsys):
    monkeypatch.setattr("vlkernels.ops.checks.passes", lambda kernel, *_: kernel == "attention/torch")
    assert main(["demo", "--backend", "triton", "--frames", "1", "--group", "1", "--no-compare", "--json"]) == 0
    assert set(json.loads(capsys.readouterr().out)["kernels"].values()) == {"torch"}


def test_demo_without_comparing(capsys):
    assert main(["demo", "--frames", "1", "--group", "1", "--no-compare", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["frames"], report["stock"], report["max_logprob_error"]) == (1, None, None)


@pytest.mark.parametrize("launcher", ["own ranks", "torchrun"])
@pytest.mark.slow
def test_demo_on_ranks(launcher):
    start = torchrun(2) if launcher == "torchrun" else ()
    report = json.loads(on_cpu(*start, "-m", "vlkernels", "demo", "--cp", "2", *SMALL, "--json"))
    assert report["cp"] == 2
    assert max(report["max_logprob_error"], report["max_gradient_error"]) < 1e-4


@pytest.mark.parametrize("victim", ["a rank", "the parent"])
@pytest.mark.slow
def test_demo_leaves_no_process_behind(victim):
    command = [sys.executable, "-m", "vlkernels", "demo", "--cp", "3"]
    environment = clean_environment(CUDA_VISIBLE_DEVICES="")
    with subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True) as demo:
        assert any(line.startswith("Patched") for line in demo.stderr)
        family = psutil.Process(demo.pid).children(recursive=True)
        ranks = [process for process in family if process.ppid() != demo.pid]
        assert len(ranks) == 3
        (ranks[1] if victim == "a rank" else demo).kill()
        errors = demo.communicate(timeout=60)[1]
    assert demo.returncode != 0
    assert "Traceback" not in errors
    assert victim == "the parent" or "was ended by signal 9" in errors
    deadline = time.monotonic() + 30
    while any(map(_is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not any(map(_is_alive, family))


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--video", "missing.mp4"], "missing.mp4"),
        (["--video", __file__], "test_commands.py"),
        (["--model", "./nowhere", *SMALL], "neither a folder nor a hub name"),
        (["--model", str(ROOT / "tests"), *SMALL], "cannot load"),
        (["--model", "nobody/nothing", *SMALL], "cannot load nobody/nothing"),
    ],
)
def test_one_clear_message(arguments, message, capsys):
    assert main(["demo", *arguments, "--json"]) == 1
    shown = capsys.readouterr()
    assert shown.out == ""
    assert message in shown.err.splitlines()[-1]
    assert shown.err.count("error:") == 1


@pytest.mark.slow
def test_ranks_that_all_fail_give_one_message():
    result = run("-m", "vlkernels", "demo", "--cp", "2", "--model", "./nowhere", *SMALL, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert result.stderr.count("error:") == 1
    assert "./nowhere is neither" in result.stderr


@pytest.mark.parametrize(
    "arguments", [["--frames", "0"], ["--frames", "10000000"], ["--group", "many"], ["--cp", "-2"]]
)
def test_bad_numbers(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["demo", *arguments])
    assert "expected a whole number" in capsys.readouterr().err


@pytest.mark.slow
def test_the_fsdp2_example_trains(saved):
    arguments = ("--model", saved[0], "--video", saved[1], "--cp", "2", "--offload", "--frames", "2", "--steps", "8")
    task = ("--question", "Letters?", "--answer", "abcdefghijklmnop", "--completion-tokens", "1", "--group", "256")
    shown = on_cpu(*torchrun(2), "examples/train_fsdp2_cp.py", *arguments, *task, "--learning-rate", "5e-3")
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", shown)]
    assert len(rewards) == 8
    assert min(rewards[-2:]) > 2 * max(rewards[:2]) > 0, rewards

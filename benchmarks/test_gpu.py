"""The GPU command's handling of its stages. CI also runs the stages themselves, at tiny sizes."""

import json
import subprocess
import sys
import time

import pytest

from benchmarks import gpu
from benchmarks.gpu import LEFT_OVER, REPORT, ROOT, TIME_LIMIT, Stage, run_stages, stages

CASES = """
import os

def entries(ours):
    return {"ours": lambda: lambda: {"x": [ours()]}, "stock": lambda: lambda: {"x": [1.0]}}

def test_right(compare):
    compare("right", entries(lambda: 1.0), "stock", tolerance=1e-4)

def test_wrong(compare):
    compare("wrong", entries(lambda: 1.001), "stock", tolerance=1e-4)

def test_killed_in_its_first_timed_call(compare):
    calls = iter([lambda: 1.0, lambda: os._exit(1)])
    compare("killed", entries(lambda: next(calls)()), "stock")
"""


def test_a_stage_that_crashes_or_hangs_loses_no_results(tmp_path):
    def stage(name, ending, seconds=120):
        write = f"json.dump(dict(rows=[1]), open('{tmp_path / name}.json', 'w'))"
        code = f"import json, os, time; {write}; print('begun', flush=True); {ending}"
        return Stage(name, [sys.executable, "-c", code], seconds)

    (tmp_path / "absent.json").write_text('{"rows": ["of an earlier run"]}')
    chosen = [
        stage("hangs", "time.sleep(600)", 2),
        stage("crashes", "os.abort()"),
        Stage("absent", None, 120),
        stage("last", ""),
    ]
    run_stages(chosen, tmp_path, smoke=False, start=time.monotonic())
    report = json.loads((tmp_path / REPORT).read_text())
    assert [stage["status"] for stage in report.values()] == ["ran out of time", "failed", "absent", "passed"]
    assert [stage["is_fault"] for stage in report.values()] == [True, True, False, False]
    assert [report[name].get("rows") for name in ("crashes", "absent", "last")] == [[1], None, [1]]
    assert report["crashes"]["log"] == "begun\n"


def test_the_figures_fit_the_first_run_and_the_rest_a_second(tmp_path):
    seconds = {stage.name: stage.seconds for stage in stages(tmp_path, smoke=False)}
    first = ["correctness", *gpu.HEADLINE_STAGES]
    assert list(seconds)[: len(first)] == first
    assert sum(seconds.pop(name) for name in first) < TIME_LIMIT < 540
    assert sum(seconds.values()) < TIME_LIMIT


def test_a_stage_gets_its_whole_time_or_is_left_for_a_second_run(tmp_path, monkeypatch):
    given = {}
    monkeypatch.setattr(gpu, "run", lambda stage, _, seconds, __: given.update({stage.name: seconds}) or "passed")
    monkeypatch.setattr(time, "monotonic", lambda: TIME_LIMIT - 100)
    chosen = [Stage("long", ["x"], 101), Stage("short", ["x"], 30), Stage("last", ["x"], 90)]
    first = run_stages(chosen, tmp_path, smoke=False, start=0)
    assert given == {"short": 30, "last": 100}
    assert first["long"]["status"] == LEFT_OVER

    second = run_stages(chosen[:1], tmp_path, smoke=False, start=time.monotonic(), earlier=first)
    assert given["long"] == 101
    assert [stage["status"] for stage in second.values()] == ["passed"] * 3


def test_missing_packages_are_named_before_any_stage(tmp_path):
    command = [sys.executable, "-S", "-m", "benchmarks.gpu", "--smoke", "--out", tmp_path / "out"]  # -S hides them all
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and not (tmp_path / "out").exists()
    assert all(name in result.stderr for name in ("pip install 'torch>=", " platformdirs ", " pytest-xdist "))
    assert "av>=" not in result.stderr


@pytest.mark.slow  # which also keeps it from scripts/test, whose install has no pytest-benchmark
def test_rows_are_written_as_they_are_known_and_a_wrong_result_fails(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    flags = ["-p", "benchmarks.timing.conftest", f"--results={tmp_path}/results.json", "--smoke"]
    result = subprocess.run([*gpu.PYTEST, tmp_path / "test_cases.py", *flags], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.startswith(".F"), result.stdout + result.stderr
    rows = {(row["case"], row["name"]): row for row in json.loads((tmp_path / "results.json").read_text())["rows"]}
    assert rows["right", "ours"]["errors"] == {"x": 0} and "speedup" in rows["right", "ours"]
    assert "differ from those of stock" in rows["wrong", "ours"]["failed"]
    assert "seconds" in rows["killed", "stock"] and "first_call_seconds" in rows["killed", "ours"]

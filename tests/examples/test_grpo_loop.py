"""The whole loop in `examples/`."""

import json
import runpy
import sys

import pytest

from tests.support.processes import ROOT


def run_example(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["grpo_loop.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / "grpo_loop.py"), run_name="__main__")
    return json.loads(capsys.readouterr().out)


def test_the_policy_learns_from_the_pixels_and_stock_has_the_same_losses(monkeypatch, capsys):
    summary = run_example(monkeypatch, capsys, "--steps", 20, "--no-stock-run")
    assert summary["patched"]["first_reward"] < 1 / 3 < 0.5 < summary["patched"]["last_reward"]
    compared = summary["same_completions"]
    assert compared["steps"] == 20
    assert compared["largest_loss_gap"] <= 1e-3 < 0.1 < compared["largest_loss"]


def test_the_plot_has_both_runs(monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    run_example(monkeypatch, capsys, "--steps", 1, "--plot", tmp_path / "rewards.svg")
    assert all(f"<!-- {name} -->" in (tmp_path / "rewards.svg").read_text() for name in ("stock", "patched"))

"""`vlkernels doctor`, and how its findings steer "auto"."""

import json
from unittest import mock

import pytest
import torch

import vlkernels as vlk
from tests.support.attention import DEVICE, HERE, random_inputs
from vlkernels.cli.main import main
from vlkernels.doctor import examine
from vlkernels.doctor.cases import fused_cases
from vlkernels.doctor.examine import Result, conclude
from vlkernels.ops import findings
from vlkernels.ops.choice import served
from vlkernels.ops.findings import Cost, Findings
from vlkernels.ops.gelu import gelu
from vlkernels.ops.gelu import kernel as gelu_kernel

pytestmark = pytest.mark.usefixtures("first_use")


@pytest.mark.slow
def test_it_shows_the_checks_of_first_use_in_every_variant(first_use, capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    shown = {(r["kernel"], r["case"]) for r in report["results"] if r["error_ratio"] is not None}
    assert shown == {(check["kernel"], check["variant"].partition(";")[0]) for check in first_use.stored()}
    for kernel, direction in (("triton", "forward"), ("triton", "backward"), ("triton_atomic", "backward")):
        assert any(name == f"attention/{kernel}" and direction in case and "into" in case for name, case in shown)
    found = findings.load(HERE)
    assert (found.fastest, found.failed) == (report["fastest"], [])
    assert all(costs["torch"].tflops > 0 for costs in found.costs.values())
    assert len(found.costs) >= 4


@pytest.mark.slow
def test_a_wrong_kernel_is_reported_set_aside_and_taken_back_once_mended(monkeypatch, capsys):
    monkeypatch.setattr(examine, "BACKENDS", ["torch"])
    monkeypatch.setattr(examine, "ATOMIC", "cudnn")
    right, x = gelu_kernel.gelu, torch.randn(3, 8, device=DEVICE)
    monkeypatch.setattr(gelu_kernel, "gelu", lambda x, dout: right(x, dout) * (1 if dout is None else 1.05))
    assert main(["doctor"]) == 1
    shown = capsys.readouterr().out
    assert "FAILED, and will not be used: gelu\n" in shown
    assert torch.__version__.partition("+")[0] in shown
    assert "library is in use" in " ".join(shown.split())
    monkeypatch.setattr(gelu_kernel, "gelu", None)
    with pytest.warns(UserWarning, match="gelu failed"):
        assert torch.equal(gelu(x, "triton"), torch.nn.functional.gelu(x, approximate="tanh"))

    monkeypatch.setattr(gelu_kernel, "gelu", right)
    assert main(["doctor"]) == 0
    assert findings.load(HERE).failed == []
    assert gelu(x.requires_grad_(), "triton").sum().backward() is None  # a warning would raise


def test_a_kernel_that_could_not_run_is_reported_but_not_set_aside(first_use, monkeypatch, capsys):
    monkeypatch.setattr(examine, "BACKENDS", [])
    monkeypatch.setattr(examine, "ATOMIC", "cudnn")
    monkeypatch.setattr(examine, "fused_cases", lambda *sizes: {"gelu": fused_cases(*sizes)["gelu"]})
    with mock.patch.object(gelu_kernel, "gelu", side_effect=RuntimeError("Failed to find C compiler")):
        assert main(["doctor"]) == 1
    assert "COULD NOT RUN, and each run will try again: gelu\n" in capsys.readouterr().out
    first_use.restart()
    served.clear()
    gelu(torch.randn(3, 8, device=DEVICE), "triton")
    assert (findings.load(HERE).failed, served["gelu"]) == ([], {"triton"})


def test_a_wrong_kernel_stays_aside_while_it_cannot_run():
    results = [Result("gelu", "forward", "ok"), Result("gelu", "backward", "failed", raised=True)]
    assert conclude(results, Findings(failed=["gelu"])).failed == ["gelu"]


def test_an_interrupted_run_keeps_its_results_and_the_earlier_ones(monkeypatch):
    def interrupted(device):
        yield Result("gelu", "forward", "failed")
        yield Result("attention/torch", "a", "ok", milliseconds=1.0, cost=Cost(1, 0, 0))
        raise KeyboardInterrupt

    findings.save(Findings({"b": ["cudnn"]}, ["attention/torch", "rotary"]), HERE)
    monkeypatch.setattr("vlkernels.cli.doctor.examine", interrupted)
    assert main(["doctor"]) == 130
    assert findings.load(HERE) == Findings(
        {"a": ["torch"], "b": ["cudnn"]}, ["gelu", "rotary"], {"a": {"torch": Cost(1, 0, 0)}}
    )


def test_a_back_end_that_fails_anywhere_wins_nowhere():
    times = {"triton": 3.0, "cudnn": 1.0, "flash": 2.0}
    results = [
        Result(f"attention/{name}", "a", "ok", milliseconds=ms, cost=Cost(1, 0, 0)) for name, ms in times.items()
    ]
    found = conclude([*results, Result("attention/cudnn", "b", "failed")], Findings())
    assert (found.fastest, found.failed) == ({"a": ["flash", "triton"]}, ["attention/cudnn"])


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_file_without_costs_opens_whole_and_steers(first_use, release):
    """As version 0.1.0 first wrote format 1."""
    stored = {"fastest": {"float32/32/forward": ["torch"]}, "failed": ["attention/triton"]}
    first_use.folder.mkdir()
    name = "doctor-cpu.json" if DEVICE == "cpu" else findings.path_for(HERE).name
    (first_use.folder / name).write_text(
        json.dumps({"format": 1, "versions": findings.versions(HERE) | {"vlkernels": release}, **stored})
    )
    assert findings.load(HERE) == Findings(**stored)
    arguments = *random_inputs(5)[:3], vlk.Mask.causal([5])
    with pytest.warns(UserWarning, match="attention/triton failed `vlkernels doctor`"):
        assert torch.equal(vlk.attention(*arguments, backend="triton"), vlk.attention(*arguments, backend="torch"))


@pytest.mark.parametrize("backend", ["cudnn", "flash"])
def test_a_back_end_that_cannot_take_the_input_is_refused_by_name(backend):
    with pytest.raises(ValueError, match=f"'{backend}' back end needs bfloat16 or float16 on a CUDA device"):
        vlk.attention(*random_inputs(5)[:3], vlk.Mask.causal([5]), backend=backend)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:40], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: json.dumps(json.loads(text) | {"failed": "gelu"}), "is damaged"),
        (lambda text: json.dumps(json.loads(text) | {"costs": {"a": {"b": {"tflops": 0}}}}), "is damaged"),
        (lambda text: text.replace('"torch": "', '"torch": "0'), "other versions"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "other versions"),
    ],
)
def test_a_damaged_or_stale_file_gives_the_defaults(spoil, message):
    path = findings.save(Findings(failed=["attention/torch", "attention/triton"]), HERE)
    path.write_text(spoil(path.read_text()))
    with pytest.warns(UserWarning, match=message):
        assert vlk.attention(*random_inputs(5)[:3], vlk.Mask.causal([5])).isfinite().all()

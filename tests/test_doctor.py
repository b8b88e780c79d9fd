"""`vlkernels doctor`, and how its findings steer "auto"."""

import json
from types import SimpleNamespace

import pytest
import torch

import vlkernels as vlk
from tests.support.attention import DEVICE, random_inputs
from vlkernels.cli.main import main
from vlkernels.doctor.examine import Result, conclude
from vlkernels.kernels import gelu as gelu_kernel
from vlkernels.layout.mask import spans_of
from vlkernels.ops import choice, findings
from vlkernels.ops.gelu import gelu

HERE = torch.empty(0, device=DEVICE).device


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    findings.load.cache_clear()
    choice._warn_once.cache_clear()
    yield
    findings.load.cache_clear()


def test_a_wrong_kernel_is_reported_set_aside_and_taken_back_once_mended(monkeypatch, capsys):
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
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {"gelu", "attention/triton", "attention/torch"} <= {
        r["kernel"] for r in report["results"] if r["status"] == "ok"
    }
    assert findings.load(HERE) == findings.Findings(report["fastest"], [])


def test_a_back_end_that_fails_anywhere_wins_nowhere():
    found = conclude(
        [
            Result("attention/triton", "a", "ok", milliseconds=3.0),
            Result("attention/cudnn", "a", "ok", milliseconds=1.0),
            Result("attention/flash", "a", "ok", milliseconds=2.0),
            Result("attention/cudnn", "b", "failed"),
        ]
    )
    assert found == findings.Findings({"a": ["flash", "triton"]}, ["attention/cudnn"])


def test_auto_on_a_gpu_follows_the_findings_by_direction():
    """Only the choice is made here, so q is just its description."""
    q = type("Q", (SimpleNamespace,), {"__len__": lambda _: 900})(
        is_cuda=True, dtype=torch.bfloat16, shape=(900, 8, 128), device=HERE
    )

    def best(direction, lengths=(900,)):
        return choice._best(direction, q, spans_of(vlk.Mask.causal(lengths)).tobytes())

    assert best("forward") == "triton"
    findings.save(
        findings.Findings({"bfloat16/128/forward": ["future", "cudnn"], "bfloat16/128/backward": ["torch"]}), HERE
    )
    assert (best("forward"), best("backward"), best("forward", [2, 4] * 150)) == ("cudnn", "torch", "triton")
    findings.save(findings.Findings(failed=["attention/triton"]), HERE)
    with pytest.warns(UserWarning, match="attention/triton failed"):
        assert best("forward") == "torch"


def test_a_failed_or_absent_back_end_is_refused_by_name():
    findings.save(findings.Findings(failed=["attention/triton"]), HERE)
    for backend, message in {"triton": "failed `vlkernels doctor`", "cudnn": "bfloat16", "flash": "CUDA"}.items():
        with pytest.raises(ValueError, match=f"'{backend}' back end .*{message}"):
            vlk.attention(*random_inputs(5)[:3], vlk.Mask.causal([5]), backend=backend)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:40], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: json.dumps(json.loads(text) | {"failed": "gelu"}), "is damaged"),
        (lambda text: text.replace('"torch": "', '"torch": "0'), "other versions"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "other versions"),
    ],
)
def test_a_damaged_or_stale_file_gives_the_defaults(spoil, message):
    path = findings.save(findings.Findings(failed=["attention/torch", "attention/triton"]), HERE)
    path.write_text(spoil(path.read_text()))
    with pytest.warns(UserWarning, match=message):
        assert vlk.attention(*random_inputs(5)[:3], vlk.Mask.causal([5])).isfinite().all()

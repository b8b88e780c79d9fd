"""`vlkernels doctor --host`, on environments made of empty packages. The real ones are in `tests/integrations`."""

import json
import platform
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.processes import ROOT, run_python
from vlkernels.cli.main import main
from vlkernels.frameworks.requirements import (
    ENGINE_PACKAGES,
    FRAMEWORKS,
    REQUIREMENTS,
    check_requirements,
    require_packages,
)

SWIFT = {
    "ms-swift": ("swift", "4.6.0"),
    "vllm": ("vllm", "0.33.0"),
    "datasets": ("datasets", "4.8.4"),
    "transformers": ("transformers", "5.19.0"),
    "qwen-vl-utils": ("qwen_vl_utils", "0.0.14"),
    "msgspec": ("msgspec", "0.23.0"),
    "megatron-core": ("megatron/core", "0.19.2"),
    "mcore-bridge": ("mcore_bridge", "1.6.5"),
    "transformer-engine": ("transformer_engine/pytorch", "2.21.0"),
}
EXTRA = 'pip install ".[swift]"'


@pytest.fixture
def install(tmp_path, monkeypatch):
    """ms-swift's stack, with some releases changed. None leaves a package out."""

    def installed(changes, python="3.12.1"):
        for name, (module, version) in SWIFT.items():
            if (version := changes.get(name, version)) is None:
                monkeypatch.setitem(sys.modules, module.partition("/")[0], None)
                continue
            (tmp_path / module).mkdir(parents=True)
            (tmp_path / module / "__init__.py").touch()
            (info := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(platform, "python_version", lambda: python)

    yield installed
    for name in ("megatron", "transformer_engine", "transformer_engine.pytorch"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("changes", [{}, {"vllm": "0.33.1+cu130"}, {"ms-swift": "4.7.0.dev0"}])
def test_a_stack_that_may_work_is_ready(install, capsys, changes):
    install(changes)
    assert main(["doctor", "--host", "swift"]) == 0
    shown = capsys.readouterr().out
    assert "Ready for swift" in shown and ("untested" in shown) == ("ms-swift" in changes)
    require_packages("swift")


@pytest.mark.parametrize(
    ("changes", "python", "faults", "fix"),
    [
        ({}, "3.11.7", ["Python 3.11.7 is unfit"], "python3.12 -m venv"),
        ({"datasets": "4.6.1"}, "3.12.1", ["datasets 4.6.1 is unfit"], EXTRA),
        ({"vllm": "0.35.0", "datasets": "4.1.1"}, "3.12.1", ["vllm 0.35.0 is unfit", "datasets 4.1.1 is unfit"], EXTRA),
        ({"transformer-engine": None}, "3.12.1", ["transformer-engine is missing"], "--no-build-isolation"),
    ],
)
def test_each_fault_is_named_with_its_fix_once(install, capsys, changes, python, faults, fix):
    install(changes, python)
    assert main(["doctor", "--host", "swift"]) == 1
    assert main(["plugin-path", "swift"]) == 0
    with pytest.raises(ImportError) as at_start:
        require_packages("swift", optional=ENGINE_PACKAGES)
    for message in (*capsys.readouterr(), str(at_start.value)):
        assert all(fault in message for fault in faults) and message.count(fix) == 1

    assert main(["doctor", "--host", "swift", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["ok"] and sum(check["status"] != "ok" for check in report["checks"]) == len(faults)


def test_a_transformer_engine_built_for_another_torch_is_unfit(install, tmp_path, capsys):
    install({})
    (tmp_path / "transformer_engine/pytorch/__init__.py").write_text("raise OSError('undefined symbol: _ZN3c10')")
    assert main(["doctor", "--host", "swift"]) == 1
    assert "OSError: undefined symbol" in capsys.readouterr().out
    assert main(["doctor", "--host", "swift-rollout"]) == 0


def test_a_trainer_without_rollouts_needs_no_engine(install):
    install({"vllm": None})
    require_packages("swift", optional=ENGINE_PACKAGES)
    with pytest.raises(ImportError, match="vllm is missing"):
        require_packages("swift")


def test_the_extra_installs_what_the_doctor_wants(install):
    install({})
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["swift"]
    declared = {need.name: str(need.specifier) or "any" for need in map(Requirement, extra)}
    wanted = {check.name: check.wanted for check in check_requirements("swift")}
    assert wanted.keys() - declared.keys() == {"Python", "transformer-engine"}
    assert all(declared[name] in (wanted[name], f"=={wanted[name]}.*") for name in declared)


@pytest.mark.parametrize("host", FRAMEWORKS)
def test_a_missing_host_has_a_cure(host):
    assert all(check.fix for check in check_requirements(host) if check.status != "ok")


@pytest.mark.parametrize(("value", "is_noted"), [("1", True), ("0", False)])
def test_verls_launch_through_uv_gets_a_note_with_the_fix(value, is_noted, monkeypatch, capsys):
    monkeypatch.setenv("VERL_USE_UV", value)
    main(["doctor", "--host", "verl"])
    assert ("Set VERL_USE_UV=0 to launch in this one, or run `uv add" in capsys.readouterr().out) == is_noted


@pytest.mark.parametrize("vllm", ["0.33.0", None])
def test_a_missing_engine_is_named(install, monkeypatch, capsys, vllm):
    install({"vllm": vllm})
    monkeypatch.setitem(sys.modules, "sglang", None)
    monkeypatch.setitem(REQUIREMENTS, "verl", [])
    assert main(["doctor", "--host", "verl"]) == 0
    shown = capsys.readouterr().out
    assert ("verl samples with vllm or sglang, which is missing" in shown) == (vllm is None)
    assert shown.endswith("Ready for verl.\n" if vllm else "Ready for verl, once it has a rollout engine.\n")


def test_it_does_not_wait_for_torch():
    run_python("""
        import sys
        sys.argv[0] = "vlkernels"
        from vlkernels.cli.main import main
        main(["doctor", "--host", "vllm"])
        assert "torch" not in sys.modules
    """)

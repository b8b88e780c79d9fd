"""The quick commands do not wait for torch, and a program's `import vlkernels` still registers the ops."""

import sys
from pathlib import Path

import pytest

import vlkernels
from tests.support.processes import run, run_python
from vlkernels.cli.workload import write_sample_video


def test_the_lazy_names_are_the_public_ones():
    lazy = {name: f"vlkernels.{module}" for module, names in vlkernels._MODULES.items() for name in names}
    assert lazy == {name: getattr(vlkernels, name).__module__ for name in vlkernels.__all__}


def test_importing_registers_the_ops_of_saved_programs():
    assert "vlkernels.attention_forward vlkernels.pack_frames" in run_python(
        "import vlkernels, torch; print(torch.ops.vlkernels.attention_forward, torch.ops.vlkernels.pack_frames)"
    )


@pytest.mark.parametrize("program", [["-m", "vlkernels"], [Path(sys.executable).with_name("vlkernels")]])
def test_the_quick_commands_import_no_torch(program, tmp_path):
    video = write_sample_video(tmp_path / "clip.mp4", 4)
    for arguments in (["plan", "--model", "8B", "--video", video], ["plugin-path", "swift"], ["--help"], ["--version"]):
        result = run("-X", "importtime", *program, *arguments)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == 0 and "vlkernels.cli.main" in imported, result.stderr
        assert not {"torch", "transformers"} & imported

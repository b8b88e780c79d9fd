"""The quick commands do not wait for torch, and a program's `import vlkernels` still registers the ops."""

import ast
import sys
from pathlib import Path

import pytest
import torch

import vlkernels
from tests.support.processes import run, run_python
from vlkernels.cli.workload import write_sample_video


def test_the_lazy_names_are_those_that_a_type_checker_sees():
    stub = ast.parse(Path(vlkernels.__file__).with_suffix(".pyi").read_text())
    (declared,) = (ast.literal_eval(node.value) for node in stub.body if isinstance(node, ast.Assign))
    assert declared == vlkernels.__all__
    assert all(callable(getattr(vlkernels, name)) and name in dir(vlkernels) for name in declared)


@pytest.mark.parametrize(
    "imports",
    [
        "import vlkernels; assert 'torch' not in sys.modules; import torch",
        pytest.param("import torch, vlkernels", marks=pytest.mark.slow),
        pytest.param("from vlkernels import Mask; import torch", marks=pytest.mark.slow),
        pytest.param("import vlkernels.layout.transfers, torch; vlkernels.load_video", marks=pytest.mark.slow),
    ],
)
def test_a_program_that_only_imports_finds_the_ops_of_its_saved_graphs(imports, tmp_path):
    class Attend(torch.nn.Module):
        def forward(self, q):
            return vlkernels.attention(q, q, q, vlkernels.Mask.causal([3]))

    torch.export.save(torch.export.export(Attend(), (torch.ones(3, 1, 16),)), tmp_path / "graph.pt2")
    output = run_python(
        f"""
        import sys
        del sys.argv
        {imports}
        sys.argv = [""]
        print(len({{name for name in torch._C._dispatch_get_all_op_names() if name.startswith("vlkernels::")}}))
        print(torch.export.load("{tmp_path}/graph.pt2").module()(torch.ones(3, 1, 16)).sum().item())
        """
    )
    assert output.split() == ["27", "48.0"]


@pytest.mark.parametrize("program", [["-m", "vlkernels"], [Path(sys.executable).with_name("vlkernels")]])
def test_the_quick_commands_import_no_torch(program, tmp_path):
    video = write_sample_video(tmp_path / "clip.mp4", 4)
    for arguments in (["plan", "--model", "8B", "--video", video], ["plugin-path", "swift"], ["--help"], ["--version"]):
        result = run("-X", "importtime", *program, *arguments)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == 0 and "vlkernels.cli.main" in imported, result.stderr
        assert not {"torch", "transformers"} & imported

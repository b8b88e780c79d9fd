"""Only `models/` knows a model's name, and its registry needs no torch."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import vlkernels
from vlkernels.models import FAMILIES

PACKAGE = Path(vlkernels.__file__).parent
NAME = re.compile("|".join(sorted({re.match("[a-z]+", kind)[0] for one in FAMILIES for kind in one.classes})), re.I)
# The engines and ms-swift have classes of their own for each model, which our hooks and requirements must name.
MAY_NAME = ("models/", "integrations/vllm/", "integrations/sglang/", "integrations/swift/")
MAY_NAME += ("frameworks/hooks.py", "frameworks/requirements.py")


def names_in(source):
    """The lines whose identifiers, imports or strings name a model. Docstrings and help texts are for users."""
    tree = ast.parse(source)
    prose = [
        node.value for node in ast.walk(tree) if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    ]
    prose += [node.value for node in ast.walk(tree) if isinstance(node, ast.keyword) and node.arg == "help"]
    skipped = {inner for node in prose for inner in ast.walk(node)}
    fields = [(node, value) for node in ast.walk(tree) if node not in skipped for _, value in ast.iter_fields(node)]
    return sorted({node.lineno for node, value in fields if isinstance(value, str) and NAME.search(value)})


def test_the_search_finds_names_in_code_and_not_in_prose():
    source = '"""Qwen"""\nimport qwen_x\nf(help="Qwen")\nx = f"{y} Qwen"\nx.Qwen3Config\nfrom a.qwen3 import b  # Qwen'
    assert names_in(source) == [2, 4, 5, 6]


def test_no_code_outside_the_families_names_a_model():
    files = [path for path in PACKAGE.rglob("*.py") if not path.relative_to(PACKAGE).as_posix().startswith(MAY_NAME)]
    assert len(files) > 100
    assert [f"{path.relative_to(PACKAGE)}:{line}" for path in files for line in names_in(path.read_text())] == []


def test_the_registry_imports_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, vlkernels.models; assert 'torch' not in sys.modules"], check=True
    )

"""The examples use only the names that a package exports."""

import ast
import re

import pytest

from tests.support.processes import ROOT

PUBLIC_MODULE = re.compile(r"vlkernels(\.integrations\.\w+|\.data\.rows)?")


def exported(module):
    """Its `__all__`, read without importing it, since most need a trainer."""
    if not PUBLIC_MODULE.fullmatch(module):
        return []
    path = ROOT / module.replace(".", "/")
    file = next(one for one in (path / "__init__.pyi", path / "__init__.py", path.with_suffix(".py")) if one.exists())
    assignments = (node for node in ast.parse(file.read_text()).body if isinstance(node, ast.Assign))
    return next((ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "__all__"), [])


def private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    imports = [name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    modules = {name.asname or name.name: name.name for name in imports}
    used = [(node.module, name.name) for node in nodes if isinstance(node, ast.ImportFrom) for name in node.names]
    used += [(modules.get(ast.unparse(node.value), ""), node.attr) for node in nodes if isinstance(node, ast.Attribute)]
    used += [(module, "") for module in modules.values() if not PUBLIC_MODULE.fullmatch(module)]
    return [
        f"{module}.{name}" for module, name in used if module.startswith("vlkernels") and name not in exported(module)
    ]


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_uses_only_public_names(example):
    assert private_names(example.read_text()) == []


@pytest.mark.parametrize(
    "source",
    [
        "from vlkernels.models.small import small_model",
        "from vlkernels.integrations.trl import trainer",
        "import vlkernels.ops",
        "import vlkernels as vlk; vlk.api.patch",
    ],
)
def test_a_private_name_is_found(source):
    assert len(private_names(source)) == 1

"""What the manual says that can be checked without running it."""

import ast
import json
import re
from functools import cache

import pytest

from tests.docs.pages import PAGES, blocks, undefined_names
from tests.support.processes import ROOT

DOCS = ROOT / "docs"


@cache
def sources():
    return {path: ast.parse(path.read_text()) for path in ROOT.glob("vlkernels/**/*.py*") if path.suffix != ".pyc"}


@cache
def strings():
    """Each string of the package but its docstrings, with `...` for the fields of an f-string."""
    found = []
    for tree in sources().values():
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            if isinstance(node, ast.JoinedStr):
                found.append("".join(part.value if isinstance(part, ast.Constant) else "..." for part in node.values))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                found.append(node.value)
    return "\n".join(found)


def test_the_guides_are_short():
    guides = [page for page in PAGES if DOCS in page.parents and page.name not in ("api.md", "performance.md")]
    words = {page.name: len(page.read_text().split()) for page in guides}
    assert sum(words.values()) <= 14_000, words


def test_each_message_in_troubleshooting_is_in_the_source():
    quoted = re.findall(r"^- (?:No line begins )?(`[^`]+`)?", (DOCS / "troubleshooting.md").read_text(), re.M)
    assert quoted and all(quoted), "each entry begins with its message"
    assert [message for message in quoted if message.strip("`") not in strings()] == []


def test_the_variables_are_those_that_the_source_reads():
    named = set(re.findall(r"VLKERNELS_[A-Z_]+", "".join(page.read_text() for page in PAGES)))
    listed = set(re.findall(r"^\| `(VLKERNELS_[A-Z_]+)", (DOCS / "commands.md").read_text(), re.M))
    back_end = {"VLKERNELS_SHARED_PROMPT"}  # vLLM's name for it, and no variable
    assert named == listed | back_end == set(re.findall(r"VLKERNELS_[A-Z_]+", strings()))


def test_the_reference_has_every_public_name():
    entries = re.findall(r"^::: (\S+)", (DOCS / "api.md").read_text(), re.M)
    missing = []
    for path, tree in sources().items():
        package = ".".join(path.parent.relative_to(ROOT).parts)
        is_public = path.stem == "__init__" and re.fullmatch(r"vlkernels(\.integrations\.\w+)?", package)
        for node in tree.body if is_public and package not in entries else ():
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                listed = {entry.rpartition(".")[2] for entry in entries if entry.startswith(package)}
                missing += [f"{package}.{name}" for name in ast.literal_eval(node.value) if name not in listed]
    assert missing == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_snippet_defines_the_names_that_it_uses(page):
    """This covers those that need a GPU, which test_snippets.py cannot run."""
    assert [names for block in blocks(page, "python") if (names := undefined_names(block))] == []


def test_a_snippet_that_goes_on_from_another_is_noticed():
    assert undefined_names("import torch.nn\nx = [vlk.patch(one) for one in model(torch, len)]") == ["model", "vlk"]


def test_the_readme_has_the_quickstart_that_is_tested_under_trl():
    program = re.sub(r"\A(#.*\n)*", "", (ROOT / "examples/quickstart.py").read_text())
    assert blocks(ROOT / "README.md", "python") == [program]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    path = r"(?<![\w/])(?:tests|benchmarks|instruments|scripts|\.ci)/[\w/.-]*\w(?![\w{*/.-]*[{*])"
    paths = re.findall(path, page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readmes_table_of_models_has_the_surveys_counts():
    verdicts = [one["text"][0] for one in json.loads((ROOT / "benchmarks/results/survey.json").read_text()).values()]
    counts = re.findall(
        r"^\| \[?(\d+) (?:architectures|others|that the survey)", (ROOT / "README.md").read_text(), re.M
    )
    assert list(map(int, counts)) == [verdicts.count(verdict) for verdict in ("exact", "refused", "not built")]

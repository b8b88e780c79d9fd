"""The manual's pages, and their fenced blocks."""

import ast
import builtins
import re

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def undefined_names(snippet):
    """The names that a Python snippet reads, and nowhere imports, assigns or defines."""
    read, defined = set(), set(dir(builtins))
    for node in ast.walk(ast.parse(snippet)):
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                read.add(name)
            case ast.Name(id=name) | ast.arg(arg=name) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                defined.add(name)
            case ast.alias(name=name, asname=alias):
                defined.add(alias or name.partition(".")[0])
    return sorted(read - defined)

"""The kinds of requirement that a framework can have, and the result of checking one."""

import importlib
import os
import platform
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Literal, Protocol

from packaging.specifiers import SpecifierSet

from vlkernels.frameworks.framework import Framework


@dataclass(frozen=True)
class Verdict:
    name: str
    found: str | None
    wanted: str
    status: Literal["ok", "note", "untested", "missing", "unfit"]
    fix: str = ""
    reason: str = ""

    @property
    def failed(self) -> bool:
        return self.status in ("missing", "unfit")

    @property
    def fault(self) -> str:
        if self.status == "missing":
            return f"{self.name} is missing"
        installed = f"{self.name} {self.found}" if self.found else self.name
        return f"{installed} is unfit (wanted: {self.wanted}; {self.reason})"


class Requirement(Protocol):
    def check(self, load: bool, /) -> Verdict: ...


@dataclass(frozen=True)
class Python:
    oldest: str
    reason: str

    def check(self, _: bool) -> Verdict:
        version, wanted = platform.python_version(), f">={self.oldest}"
        if SpecifierSet(wanted).contains(version.rstrip("+"), prereleases=True):
            return Verdict("Python", version, wanted, "ok")
        fix = f"python{self.oldest} -m venv .venv, and install there"
        return Verdict("Python", version, wanted, "unfit", fix, self.reason)


@dataclass(frozen=True)
class Package:
    framework: Framework
    module: str
    allowed: str = ""  # other releases fail, while an untested one may work
    reason: str = ""
    fix: str = ""
    compiled: str = ""  # a module that is built for one torch, so that only importing it shows whether it works

    def check(self, load: bool) -> Verdict:
        name, version, tested = self.framework.distribution, self.framework.version, self.framework.tested
        pin = self.allowed or (f"=={tested[-1]}.*" if tested else "")
        fix = self.fix or f'pip install "{name}{pin}"'
        wanted = self.framework.source if self.framework.source_only else self.allowed or ", ".join(tested) or "any"
        if not _is_importable(self.module):
            return Verdict(name, None, wanted, "missing", fix)
        if version and not SpecifierSet(self.allowed).contains(version, prereleases=True):
            return Verdict(name, version, wanted, "unfit", fix, self.reason)
        if load and self.compiled:
            try:
                importlib.import_module(self.compiled)
            except Exception as error:  # its loader raises many kinds
                reason = f"importing it fails with {type(error).__name__}: {' '.join(str(error).split())[:200]}"
                return Verdict(name, version, wanted, "unfit", f"pip uninstall {name}-torch; {fix}", reason)
        if tested and not self.framework.is_tested:
            return Verdict(name, version, wanted, "untested", fix)
        return Verdict(name, version, wanted, "ok")


@dataclass(frozen=True)
class EntryPoint:
    """A framework finds its plugin through the installed metadata, which a folder on PYTHONPATH lacks."""

    group: str

    def check(self, _: bool) -> Verdict:
        if metadata.entry_points(group=self.group, name="vlkernels"):
            return Verdict("vlkernels plugin", self.group, self.group, "ok")
        return Verdict("vlkernels plugin", None, self.group, "missing", "pip install . in the vlkernels checkout")


@dataclass(frozen=True)
class OwnEnvironment:
    """A framework's scripts may launch in another environment than this one, where vlkernels cannot even warn."""

    name: str
    variable: str  # with which they stay in this one, if it is 0
    reason: str
    fix: str

    def check(self, _: bool) -> Verdict:
        found, wanted = os.environ.get(self.variable), f"{self.variable}=0"
        if found == "0":
            return Verdict(self.name, wanted, wanted, "ok")
        return Verdict(self.name, None, wanted, "note", self.fix, self.reason)


@dataclass(frozen=True)
class Hooks:
    """The hooks of an adapter must exist. Only importing the framework shows whether they do."""

    framework: Framework
    hooks: tuple[str, ...]
    fix: str = ""

    def check(self, load: bool) -> Verdict:
        name, wanted = f"{self.framework.distribution} hooks", str(len(self.hooks))
        fix = self.fix or f'pip install "{self.framework.distribution}=={self.framework.tested[-1]}.*"'
        if not load or not _is_importable(self.hooks[0].partition(".")[0]):
            return Verdict(name, None, wanted, "untested", fix)
        try:
            self.framework.require(*self.hooks)
        except Exception as error:  # a framework's imports raise many kinds
            return Verdict(name, None, wanted, "unfit", fix, " ".join(str(error).split()))
        return Verdict(name, wanted, wanted, "ok")


def _is_importable(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # its parent is missing
        return False

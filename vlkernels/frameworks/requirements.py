"""The packages that each host needs, for `vlkernels doctor --host` and for ms-swift's plugin at start-up.

An adapter may list its own, as `STACK` in a `stack.py` in its folder. Importing that must not import the host.
"""

import importlib
import os
import platform
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, Protocol

from packaging.specifiers import SpecifierSet

from vlkernels.frameworks.hooks import Host

MEGATRON = Host("megatron-core", ("0.16", "0.19", "0.20", "0.21"))
BRIDGE = Host("megatron-bridge", ("0.4", "0.6", "0.7", "0.8"))
MCORE_BRIDGE = Host("mcore-bridge", ("1.6",))
SWIFT = Host("ms-swift", ("4.6",))
VLLM = Host("vllm", ("0.33", "0.34", "0.35"))
SGLANG = Host("sglang", ("0.5.23", "1.0"))

ENGINE_PACKAGES = ("vllm", "msgspec")  # of ms-swift's stack, those that only its rollouts need
_SWIFT_EXTRA = 'pip install ".[swift]" in the vlkernels checkout'


@dataclass(frozen=True)
class PackageCheck:
    name: str
    found: str | None
    wanted: str
    status: Literal["ok", "note", "untested", "missing", "unfit"]
    cure: str = ""
    reason: str = ""

    @property
    def failed(self) -> bool:
        return self.status in ("missing", "unfit")


class Need(Protocol):
    def check(self, load: bool, /) -> PackageCheck: ...


@dataclass(frozen=True)
class Python:
    fits: str
    release: str = "3.12"  # one that fits
    reason: str = "megatron-core 0.17 and later need it"

    def check(self, _: bool) -> PackageCheck:
        version = platform.python_version()
        if SpecifierSet(self.fits).contains(version.rstrip("+"), prereleases=True):
            return PackageCheck("Python", version, self.fits, "ok")
        cure = f"python{self.release} -m venv .venv, and install there"
        return PackageCheck("Python", version, self.fits, "unfit", cure, self.reason)


@dataclass(frozen=True)
class Package:
    host: Host
    module: str
    fits: str = ""  # other releases fail, while an untested one may work
    reason: str = ""
    cure: str = ""
    compiled: str = ""  # a module that is built for one torch, so that only importing it shows whether it works

    def check(self, load: bool) -> PackageCheck:
        name, version, tested = self.host.distribution, self.host.version, self.host.tested
        pin = self.fits or (f"=={tested[-1]}.*" if tested else "")
        wanted, cure = self.fits or ", ".join(tested) or "any", self.cure or f'pip install "{name}{pin}"'
        if self.host.source_only:
            wanted = self.host.source
        if not _is_importable(self.module):
            return PackageCheck(name, None, wanted, "missing", cure)
        if version and not SpecifierSet(self.fits).contains(version, prereleases=True):
            return PackageCheck(name, version, wanted, "unfit", cure, self.reason)
        if load and self.compiled:
            try:
                importlib.import_module(self.compiled)
            except Exception as error:  # its loader raises many kinds
                reason = f"importing it fails with {type(error).__name__}: {' '.join(str(error).split())[:200]}"
                return PackageCheck(name, version, wanted, "unfit", f"pip uninstall {name}-torch; {cure}", reason)
        if tested and not self.host.is_tested:
            return PackageCheck(name, version, wanted, "untested", cure)
        return PackageCheck(name, version, wanted, "ok")


@dataclass(frozen=True)
class EntryPoint:
    """A host finds its plugin through the installed metadata, which a folder on PYTHONPATH lacks."""

    group: str

    def check(self, _: bool) -> PackageCheck:
        if metadata.entry_points(group=self.group, name="vlkernels"):
            return PackageCheck("vlkernels plugin", self.group, self.group, "ok")
        return PackageCheck("vlkernels plugin", None, self.group, "missing", "pip install . in the vlkernels checkout")


@dataclass(frozen=True)
class OwnEnvironment:
    """A host's scripts may launch in another environment than this one, where nothing of ours can run or speak."""

    name: str
    variable: str  # with which they stay in this one, if it is 0
    reason: str
    cure: str

    def check(self, _: bool) -> PackageCheck:
        found, wanted = os.environ.get(self.variable), f"{self.variable}=0"
        if found == "0":
            return PackageCheck(self.name, wanted, wanted, "ok")
        return PackageCheck(self.name, None, wanted, "note", self.cure, self.reason)


@dataclass(frozen=True)
class Hooks:
    """What an adapter replaces or calls in its host, as for `Host.check`. Only importing the host shows them."""

    host: Host
    hooks: tuple[str, ...]
    cure: str = ""

    def check(self, load: bool) -> PackageCheck:
        name, wanted = f"{self.host.distribution} hooks", str(len(self.hooks))
        cure = self.cure or f'pip install "{self.host.distribution}=={self.host.tested[-1]}.*"'
        if not load or not _is_importable(self.hooks[0].partition(".")[0]):
            return PackageCheck(name, None, wanted, "untested", cure)
        try:
            self.host.require(*self.hooks)
        except Exception as error:  # a host's imports raise many kinds
            return PackageCheck(name, None, wanted, "unfit", cure, " ".join(str(error).split()))
        return PackageCheck(name, wanted, wanted, "ok")


def _is_importable(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # its parent is missing
        return False


def _by_swift_extra(*packages: Package) -> tuple[Package, ...]:
    return tuple(replace(package, cure=_SWIFT_EXTRA) for package in packages)


TRANSFORMERS = Package(Host("transformers", ()), "transformers", ">=5.5", "vlkernels needs its Qwen3-VL")
TRANSFORMER_ENGINE = Package(
    Host("transformer-engine", ()),
    "transformer_engine",
    cure='pip install --no-build-isolation --no-cache-dir "transformer-engine[pytorch,core_cu13]"',
    compiled="transformer_engine.pytorch",
)
MEGATRON_STACK = (Python(">=3.12"), Package(MEGATRON, "megatron.core"))
BRIDGE_STACK = (*MEGATRON_STACK, Package(BRIDGE, "megatron.bridge"), TRANSFORMER_ENGINE)
_SWIFT = _by_swift_extra(
    Package(SWIFT, "swift"),
    Package(Host("vllm", ()), "vllm", "==0.33.*", "later releases exclude the datasets that ms-swift needs"),
    Package(Host("datasets", ()), "datasets", ">=4.7", "ms-swift imports its Json feature"),
    replace(TRANSFORMERS, fits=">=5.17", host=Host("transformers", ("5.17", "5.18", "5.19"))),
    Package(Host("qwen-vl-utils", ()), "qwen_vl_utils", ">=0.0.14", "earlier releases lack Qwen3-VL's sizes"),
    Package(Host("msgspec", ()), "msgspec"),
)
_SWIFT_MEGATRON = _by_swift_extra(
    Package(replace(MEGATRON, tested=("0.19",)), "megatron.core"), Package(MCORE_BRIDGE, "mcore_bridge")
)
_STACKS: dict[str, tuple[Need, ...]] = {
    "swift": (Python(">=3.12"), *_SWIFT, *_SWIFT_MEGATRON, TRANSFORMER_ENGINE),
    "swift-rollout": _SWIFT,
    "megatron": MEGATRON_STACK,
    "megatron-bridge": BRIDGE_STACK,
    "vllm": (Package(VLLM, "vllm"), EntryPoint("vllm.general_plugins")),
    "sglang": (Package(SGLANG, "sglang"), EntryPoint("sglang.srt.plugins")),
    "transformers": (TRANSFORMERS,),
}
_ADAPTERS = {
    path.parent.name.replace("_", "-"): path.parent.name
    for path in Path(__file__).parents[1].glob("integrations/*/stack.py")
}
FRAMEWORKS = tuple(sorted({*_STACKS, *_ADAPTERS}))


def check_requirements(host: str, load: bool = False) -> list[PackageCheck]:
    """From the installed metadata. With `load`, compiled packages and hooks are also imported, which takes seconds."""
    stack = (
        importlib.import_module(f"vlkernels.integrations.{_ADAPTERS[host]}.stack").STACK
        if host in _ADAPTERS
        else _STACKS[host]
    )
    return [need.check(load) for need in stack]


def faults_of(host: str, checks: Iterable[PackageCheck]) -> str:
    """One message with every fault, and then each cure once. It is empty if there is no fault."""
    if not (failed := [check for check in checks if check.failed]):
        return ""
    faults = [
        f"{check.name} is missing"
        if check.status == "missing"
        else f"{' '.join(filter(None, (check.name, check.found)))} is unfit (wanted: {check.wanted}; {check.reason})"
        for check in failed
    ]
    cures = dict.fromkeys(check.cure for check in failed)
    lines = [f"this environment cannot run {host}:", *faults, "The cure, in this order:", *cures]
    return "\n".join(line if line.endswith(":") else f"  {line}" for line in lines)


def require_stack(host: str, optional: Collection[str] = ()) -> None:
    """Raise an ImportError with `faults_of`. The `optional` packages may be missing, but not unfit."""
    checks = check_requirements(host)
    if any(check.failed and not (check.status == "missing" and check.name in optional) for check in checks):
        raise ImportError(f"vlkernels: {faults_of(host, checks)}")

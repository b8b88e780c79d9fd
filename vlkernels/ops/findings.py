"""What `vlkernels doctor` found on a device, kept in a file for later runs."""

import json
import os
import re
import tempfile
import warnings
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from platformdirs.unix import Unix

from vlkernels.ops.dtypes import dtype_name

FORMAT = 1
_EARLIER_RELEASES = ("0.1.0", "0.2.0")  # whose findings still hold
_DISTRIBUTIONS = ("torch", "triton", "flash-attn", "flash-attn-3", "flash-attn-4")


@dataclass(frozen=True)
class Cost:
    """A call takes its FLOPs at `tflops`, and `call_ms`. The first call of each shape takes `plan_ms` more."""

    tflops: float
    call_ms: float
    plan_ms: float

    def __post_init__(self) -> None:
        if not (self.tflops > 0 and self.call_ms >= 0 and self.plan_ms >= 0):
            raise ValueError(self)


@dataclass(frozen=True)
class Findings:
    # By "<dtype>/<head size>/<forward or backward>", the attention back ends that passed, fastest first.
    fastest: dict[str, list[str]] = field(default_factory=dict, hash=False)
    # Kernels, and back ends as "attention/<name>", that gave a wrong result or did not run.
    failed: list[str] = field(default_factory=list, hash=False)
    # By the same cases as `fastest`, and then by kernel. A file may have none.
    costs: dict[str, dict[str, Cost]] = field(default_factory=dict, hash=False)


def case_name(dtype: torch.dtype, dim: int, direction: str) -> str:
    return f"{dtype_name(dtype)}/{dim}/{direction}"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def versions(device: torch.device) -> dict[str, str]:
    """Everything whose change makes findings stale."""
    from vlkernels import __version__

    found = {"vlkernels": __version__}
    for name in _DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    if device.type == "cuda":
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return found


def device_slug(device: torch.device) -> str:
    return re.sub(r"[^a-z0-9]+", "-", device_name(device).lower())


def cache_folder() -> Path:
    """Under `~/.cache` on macOS too, like torch's."""
    return Path(os.environ.get("VLKERNELS_CACHE_DIR") or Unix("vlkernels").user_cache_dir).expanduser()


def path_for(device: torch.device) -> Path:
    return cache_folder() / f"doctor-{device_slug(device)}.json"


def write_whole(path: Path, content: Any) -> None:
    """A running job never reads half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_text(json.dumps(content, indent=2))
        draft.replace(path)


def save(findings: Findings, device: torch.device) -> Path:
    write_whole(path_for(device), {"format": FORMAT, "versions": versions(device), **asdict(findings)})
    load.cache_clear()
    return path_for(device)


@cache
def load(device: torch.device) -> Findings:
    """Empty if there is no file, and with a warning if it is damaged or stale."""
    path = path_for(device)
    try:
        stored = json.loads(path.read_bytes())
        now = versions(device)
        valid = [now, *(now | {"vlkernels": release} for release in _EARLIER_RELEASES)]
        if stored["format"] == FORMAT and stored["versions"] in valid:
            return Findings(
                {case: _names(names) for case, names in stored["fastest"].items()},
                _names(stored["failed"]),
                {
                    case: {name: Cost(**cost) for name, cost in costs.items()}
                    for case, costs in stored.get("costs", {}).items()
                },
            )
        problem = "was written with other versions"
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return Findings()
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        problem = "is damaged"
    warnings.warn(f"vlkernels: {path} {problem}, so the default kernels are used; run `vlkernels doctor`", stacklevel=2)
    return Findings()


def _names(value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise TypeError(value)
    return value

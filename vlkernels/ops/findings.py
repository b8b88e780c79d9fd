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

import torch

FORMAT = 1
_DISTRIBUTIONS = ("torch", "triton", "flash-attn", "flash-attn-3", "flash-attn-4")


@dataclass(frozen=True)
class Findings:
    # By "<dtype>/<head size>/<forward or backward>", the attention back ends that passed, fastest first.
    fastest: dict[str, list[str]] = field(default_factory=dict)
    # Kernels, and back ends as "attention/<name>", that gave a wrong result or did not run.
    failed: list[str] = field(default_factory=list)


def case_name(dtype: torch.dtype, dim: int, direction: str) -> str:
    return f"{str(dtype).removeprefix('torch.')}/{dim}/{direction}"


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


def path_for(device: torch.device) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("VLKERNELS_CACHE_DIR") or os.path.join(caches, "vlkernels")
    return Path(folder) / f"doctor-{re.sub(r'[^a-z0-9]+', '-', device_name(device).lower())}.json"


def save(findings: Findings, device: torch.device) -> Path:
    path = path_for(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # a running job never reads half a file
        draft = Path(folder) / path.name
        draft.write_text(json.dumps({"format": FORMAT, "versions": versions(device), **asdict(findings)}, indent=2))
        draft.replace(path)
    load.cache_clear()
    return path


@cache
def load(device: torch.device) -> Findings:
    """Empty if there is no file, and with a warning if it is damaged or stale."""
    path = path_for(device)
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] == FORMAT and stored["versions"] == versions(device):
            return Findings(
                {case: _names(names) for case, names in stored["fastest"].items()}, _names(stored["failed"])
            )
        problem = "was written with other versions"
    except (FileNotFoundError, NotADirectoryError):
        return Findings()
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        problem = "is damaged"
    warnings.warn(f"vlkernels: {path} {problem}, so the default kernels are used; run `vlkernels doctor`", stacklevel=2)
    return Findings()


def _names(value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise TypeError(value)
    return value

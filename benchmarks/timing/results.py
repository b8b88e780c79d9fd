"""The results file: the device, the versions and the quantiles of each measurement. It is rewritten after each one."""

import json
import platform
from collections.abc import Callable, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from vlkernels.ops.findings import device_name, versions

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCES = {"smoke": 1e-4, "cpu": 1e-4, "gpu": 0.03}  # against a peer: in fp32 on a CPU, and in bf16 on a GPU


def hardware() -> str:
    if DEVICE.type == "cuda":
        return device_name(DEVICE)
    description = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    names = [line.partition(":")[2].strip() for line in description.splitlines() if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads"


def quantiles(samples: ArrayLike) -> dict[str, float]:
    values = np.quantile(samples, [0, 0.2, 0.5, 0.8, 1]).tolist()
    return {
        name: float(f"{value:.4g}") for name, value in zip(("min", "q20", "median", "q80", "max"), values, strict=True)
    }


def relative_errors(got: Mapping[str, ArrayLike], wanted: Mapping[str, ArrayLike]) -> dict[str, float]:
    """An error is NaN if both sides are zero, so that a comparison of nothing cannot pass."""
    pairs = {name: [torch.as_tensor(side[name]).double().cpu() for side in (got, wanted)] for name in wanted}
    return {name: float(f"{(ours - theirs).norm() / theirs.norm():.3g}") for name, (ours, theirs) in pairs.items()}


class Results:
    def __init__(self, path: Path | None, smoke: bool) -> None:
        self._path = path
        self.rows: list[dict[str, Any]] = []
        self._header = {
            "device": hardware(),
            "smoke": smoke,
            "versions": versions(DEVICE)
            | {"transformers": metadata.version("transformers"), "python": platform.python_version()},
        }

    def add(self, **row: Any) -> None:
        self.rows.append(row)
        self._write()

    def started(self, **row: Any) -> Callable[..., None]:
        """Writes a row, and gives a function that writes more fields into it as they become known."""
        self.add(**row)
        return partial(self._update, self.rows[-1])

    def _update(self, row: dict[str, Any], **fields: Any) -> None:
        row.update(fields)
        self._write()

    def _write(self) -> None:
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_suffix(".draft")
            rows = ",\n".join(f"  {json.dumps(row)}" for row in self.rows)
            draft.write_text(f'{json.dumps(self._header)[:-1]}, "rows": [\n{rows}\n]}}\n')
            draft.replace(self._path)

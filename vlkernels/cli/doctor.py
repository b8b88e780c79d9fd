"""`vlkernels doctor`: examine the kernels, show the table, and save the findings for "auto"."""

import json
import platform
import warnings
from argparse import Namespace
from dataclasses import asdict

import torch
from rich.console import Console
from rich.table import Table

from vlkernels.doctor.examine import Result, conclude, examine
from vlkernels.ops import findings
from vlkernels.ops.checks import ALLOWED_ERROR_RATIO


def run_doctor(options: Namespace) -> int:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    progress, results, unsaved = Console(stderr=True), [], None
    with warnings.catch_warnings(action="ignore"):  # a stale file is about to be replaced
        earlier = findings.load(device)
    torch.manual_seed(0)
    with progress.status("Starting") as status:
        for result in examine(device):
            status.update(f"Checked {result.kernel}, {result.case}")
            results.append(result)
            found = conclude(results, earlier)
            try:
                findings.save(found, device)  # as it goes, since a kernel may hang or crash
            except OSError as error:
                unsaved = error
    name, versions = findings.device_name(device), findings.versions(device)
    if options.json:
        machine = {"device": name, "versions": versions | {"python": platform.python_version()}}
        report = {"results": list(map(asdict, results)), **asdict(found), "path": str(findings.path_for(device))}
        print(json.dumps(machine | report, indent=2))
    else:
        _show(name, versions, results, found)
    if unsaved:
        raise OSError(f"cannot save the findings ({unsaved}); set VLKERNELS_CACHE_DIR to a writable folder")
    progress.print(f"Saved in {findings.path_for(device)}", markup=False, highlight=False, soft_wrap=True)
    return 1 if found.failed or any(result.status == "failed" for result in results) else 0


def _show(device: str, versions: dict[str, str], results: list[Result], found: findings.Findings) -> None:
    console = Console(markup=False, highlight=False)
    console.print(f"{device}: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    table = Table("Kernel", "Case", "Check", "Error", "ms", "PyTorch ms", box=None, pad_edge=False)
    for result in results:
        if result.status != "unavailable":
            figures = (result.error_ratio, result.milliseconds, result.reference_milliseconds)
            cells = ("" if figure is None else f"{figure:.2f}" for figure in figures)
            table.add_row(result.kernel, result.case, result.status, *cells)
    console.print(table)
    console.print(f"Error is a multiple of plain PyTorch's, against float64; up to {ALLOWED_ERROR_RATIO:g} passes.\n")
    kernels_by_note: dict[str, dict[str, None]] = {}
    for result in results:
        if result.note:
            kernels_by_note.setdefault(result.note, {})[result.kernel] = None
    for note, kernels in kernels_by_note.items():
        console.print(f"{', '.join(kernels)}: {note}")
    for case, costs in sorted(found.costs.items()):
        for name, cost in costs.items():
            prices = f"{cost.tflops:.3g} TFLOP/s, {cost.call_ms:.2f} ms a call, {cost.plan_ms:.0f} ms a new shape"
            console.print(f"{case}, {name}: {prices}")
    if raised := sorted({result.kernel for result in results if result.raised} - set(found.failed)):
        console.print(f"COULD NOT RUN, and each run will try again: {', '.join(raised)}", style="bold red")
    if found.failed:
        console.print(f"FAILED, and will not be used: {', '.join(found.failed)}", style="bold red")

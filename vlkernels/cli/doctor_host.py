"""`vlkernels doctor --host`: are the packages that a framework needs installed, in releases that work together?"""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict

from rich.console import Console
from rich.table import Table

from vlkernels.frameworks.checking import Verdict
from vlkernels.frameworks.requirements import check_requirements, describe_faults

# What each trainer samples with. One is enough, and it may be in another environment, so its absence is no fault.
_ENGINES = {"verl": ("vllm", "sglang"), "trinity": ("vllm",), "slime": ("sglang",), "nemo-rl": ("vllm", "sglang")}


def run_doctor_host(options: Namespace) -> int:
    with redirect_stdout(sys.stderr):  # what an import prints
        checks = check_requirements(options.host, load=True)
    engine = _check_engine(options.host) if options.host in _ENGINES else None
    checks += [engine] if engine else []
    faults = describe_faults(options.host, checks)
    if options.json:
        print(json.dumps({"host": options.host, "ok": not faults, "checks": list(map(asdict, checks))}, indent=2))
    else:
        table = Table("Package", "Installed", "Wanted", "Check", box=None, pad_edge=False)
        for check in checks:
            table.add_row(check.name, check.found or "", check.wanted, check.status)
        Console(markup=False, highlight=False).print(table)
        for check in checks:
            if check.status == "untested" and check.found:
                print(f"{check.name} may work. For a tested release: {check.fix}")
            if check.status == "note":
                print(f"\nNote: {check.reason}. {check.fix}")
        but = ", once it has a rollout engine" if engine and not engine.found else ""
        print(f"\nvlkernels: {faults}" if faults else f"\nReady for {options.host}{but}.")
    return 1 if faults else 0


def _check_engine(trainer: str) -> Verdict:
    packages = [check_requirements(name)[0] for name in _ENGINES[trainer]]
    wanted = " or ".join(package.name for package in packages)
    if found := [f"{one.name} {one.found or ''}".strip() for one in packages if one.status != "missing"]:
        return Verdict("rollout engine", ", ".join(found), wanted, "ok")
    reason = f"{trainer} samples with {wanted}, which is missing here"
    return Verdict("rollout engine", None, wanted, "note", f"To install it: {packages[0].fix}", reason)

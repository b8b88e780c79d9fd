"""`vlkernels doctor --host`: are the packages that a framework needs installed, in releases that work together?"""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict

from rich.console import Console
from rich.table import Table

from vlkernels.frameworks.requirements import check_requirements, describe_faults


def run_doctor_host(options: Namespace) -> int:
    with redirect_stdout(sys.stderr):  # what an import prints
        checks = check_requirements(options.host, load=True)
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
        print(f"\nvlkernels: {faults}" if faults else f"\nReady for {options.host}.")
    return 1 if faults else 0

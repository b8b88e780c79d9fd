"""Compile every shipped Triton kernel for a GPU architecture and report on its machine code. No GPU is needed.

Run: python -m benchmarks.compile_report --arch sm_90 [--json] [--tuned] [--brief]
It fails if a tuned configuration spills, or if tuned attention or decoding has lost wgmma.
"""

import argparse
import json
import os
import sys
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)  # one process cannot both interpret and compile


from instruments.launches import launches
from instruments.offline_compiler import SHARED_MEMORY, compiling_for, describe, has_atomics


def report(architecture: int, tuned_only: bool = False, brief: bool = False) -> list[dict[str, Any]]:
    rows = []
    for launch in launches(architecture):
        if launch.tuned or not tuned_only:
            with compiling_for(architecture) as driver:
                launch.run()
            about = {"op": launch.op, "configuration": launch.configuration, "tuned": launch.tuned}
            for binary in driver.loaded:
                row = {"kernel": binary.name, **about, "shared_bytes": binary.shared_bytes}
                if launch.tuned or not brief:
                    row |= {"kernel": binary.name + " with dQ" * has_atomics(binary.cubin), **describe(binary.cubin)}
                rows.append(row)
    return rows


def faults(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    def lacks_wgmma(row: dict[str, Any]) -> bool:
        multiplies = row["op"] == "attention" or row["kernel"] == "decode_kernel"
        return multiplies and row["kernel"] != "attention_delta_kernel" and row["matmul"] != "wgmma"

    return [row for row in rows if row["tuned"] and (row["spill_bytes"] or lacks_wgmma(row))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=[f"sm_{arch}" for arch in SHARED_MEMORY], default="sm_90")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--tuned", action="store_true", help="only the tuned configurations")
    parser.add_argument("--brief", action="store_true", help="disassemble only the tuned configurations")
    options = parser.parse_args()
    rows = report(int(options.arch.removeprefix("sm_")), options.tuned, options.brief)
    if options.json:
        print(json.dumps(rows, indent=2))
    elif rows:
        for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
            print("| " + " | ".join(map(str, cells)) + " |")
    if bad := faults(rows):
        sys.exit(f"tuned kernels spill or lack wgmma: {[(row['kernel'], row['configuration']) for row in bad]}")


if __name__ == "__main__":
    main()

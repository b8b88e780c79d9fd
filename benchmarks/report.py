"""A table of results files. Run: python -m benchmarks.report FILE..."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Case | Implementation | Median (ms) | Speed-up | 20th to 80th percentile |", "|---|---|---|---|---|"]
    skipped = defaultdict(dict)
    for row in rows:
        if "skipped" in row or "failed" in row:
            skipped[row["name"]][row.get("skipped") or f"FAILED: {row['failed']}"] = None
        if "seconds" not in row or "failed" in row:
            continue
        name = row["name"] + (f" ({row['note']})" if "note" in row else "")
        speedup = "{median:.2f}x | {q20:.2f} to {q80:.2f}".format(**row["speedup"]) if "speedup" in row else " | "
        lines.append(f"| {row['case']} | {name} | {1e3 * row['seconds']['median']:,.1f} | {speedup} |")
    notes = [f"Skipped {name}: {'; '.join(reasons)}" for name, reasons in skipped.items()]
    return "\n".join([*lines, "", *notes, memory_table(rows)])


def memory_table(rows: list[dict[str, Any]]) -> str:
    lines = [
        f"| {row['case']} | {row['name']} | {row['peak_bytes'] / 2**20:,.1f} |" for row in rows if "peak_bytes" in row
    ]
    return "\n".join(["| Case | Implementation | Peak memory (MiB) |", "|---|---|---|", *lines]) if lines else ""


def headline(rows: list[dict[str, Any]]) -> str:
    """For each case, the default against its baseline, and against the fastest peer."""
    lines = ["| Case | vlkernels (ms) | TFLOP/s | Against | Speed-up | Fastest peer | Speed-up |", "|---" * 7 + "|"]
    timed = [row for row in rows if "seconds" in row and "failed" not in row]
    for row in timed:
        if row["name"] in ("vlkernels", "vlkernels auto") and "speedup" in row and not row["case"].endswith("forward"):
            seconds = row["seconds"]["median"]
            peers = [peer for peer in timed if peer["case"] == row["case"] and not peer["name"].startswith("vlkernels")]
            best = min(peers, key=lambda peer: peer["seconds"]["median"])
            rate = f"{row['flops'] / seconds / 1e12:.3g}" if "flops" in row else ""
            cells = [row["case"].removesuffix(", both directions"), f"{1e3 * seconds:,.1f}", rate, row["baseline"]]
            cells += [f"{row['speedup']['median']:.2f}x", best["name"], f"{best['seconds']['median'] / seconds:.2f}x"]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()
    files = [json.loads(path.read_text()) for path in options.files]
    if len(devices := {file["device"] for file in files}) > 1:
        parser.error(f"these files come from different devices: {sorted(devices)}")
    print(table([row for file in files for row in file["rows"]]))


if __name__ == "__main__":
    main()

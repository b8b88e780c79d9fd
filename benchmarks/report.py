"""A table of results files, and the README's chart. Run: python -m benchmarks.report FILE... [--chart FILE.svg]"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

BASELINES = ("stock", "stock processor", "one rank", "SDPA flash", "PrefixGrouper", "FlexAttention")


def comparisons(rows: list[dict[str, Any]]) -> list[tuple[dict[str, Any], dict[str, Any] | None]]:
    """Each measured row, with the baseline of its case."""
    measured = defaultdict(dict)
    for row in rows:
        if "seconds" in row:
            measured[row["case"]][row["name"]] = row
    return [
        (row, next((peers[name] for name in BASELINES if name in peers), None))
        for peers in measured.values()
        for row in peers.values()
    ]


def speedup(row: dict[str, Any], baseline: dict[str, Any]) -> float:
    return baseline["seconds"]["median"] / row["seconds"]["median"]


def print_table(rows: list[dict[str, Any]]) -> None:
    print("| Case | Implementation | Median (ms) | 20th to 80th percentile | Speed-up |\n|---|---|---|---|---|")
    for row, baseline in comparisons(rows):
        low, median, high = (f"{1e3 * row['seconds'][name]:,.1f}" for name in ("q20", "median", "q80"))
        ratio = "" if baseline is None else "baseline" if baseline is row else f"{speedup(row, baseline):.2f}x"
        note = f" ({row['note']})" if "note" in row else ""
        print(f"| {row['case']} | {row['name']}{note} | {median} | {low} to {high} | {ratio} |")


def draw(rows: list[dict[str, Any]], device: str, path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    matplotlib.rcParams.update({"svg.hashsalt": "vlkernels", "svg.fonttype": "none"})
    from matplotlib import pyplot

    ours = ("vlkernels", "vlkernels auto", "vlkernels ring")
    bars = {
        f"{row['case']}\nagainst {baseline['name']}": speedup(row, baseline)
        for row, baseline in comparisons(rows)
        if baseline
        and row["name"] in ours
        and not (row["case"].startswith("attention") and row["case"].endswith("forward"))
    }
    labels = sorted(bars, key=bars.__getitem__)
    figure, axes = pyplot.subplots(figsize=(9, 0.5 * len(bars) + 1), layout="constrained")
    axes.bar_label(axes.barh(labels, [bars[label] for label in labels], color="#3a6ea5"), fmt="%.2fx", padding=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.margins(x=0.12)
    axes.set_title(f"Speed-up on {device}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    files = [json.loads(path.read_text()) for path in options.files]
    if len(devices := {file["device"] for file in files}) > 1:
        parser.error(f"these files come from different devices: {sorted(devices)}")
    rows = [row for file in files for row in file["rows"]]
    print_table(rows)
    if options.chart:
        draw(rows, files[0]["device"] + " (smoke run)" * any(file["smoke"] for file in files), options.chart)


if __name__ == "__main__":
    main()

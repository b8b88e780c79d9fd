"""`vlkernels check`: read a dataset as the trainer would, without a model's weights."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Sized
from dataclasses import fields
from statistics import median_low
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from transformers import AutoProcessor

from vlkernels.data.rows import RowOptions, RowReader, read_splits
from vlkernels.data.rows.survey import Survey, survey
from vlkernels.models.small import small_processor

_FIGURES = {
    "frames": "Frames of a video",
    "video_tokens": "Tokens of a video",
    "questions": "Questions about a video",
    "image_tokens": "Tokens of an image",
}


def run_check(options: Namespace) -> int:
    row_options = RowOptions(**{option.name: getattr(options, option.name) for option in fields(RowOptions)})
    splits = read_splits(options.dataset, options.config)
    if options.split and options.split not in splits:
        raise ValueError(f"the dataset has no split {options.split}; give one of {', '.join(splits)}")
    reader = RowReader(
        row_options, AutoProcessor.from_pretrained(options.model) if options.model else small_processor()
    )
    summaries = {}
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        for split in [options.split] if options.split else splits:
            rows = reader.undecoded(splits[split])
            total = len(rows) if isinstance(rows, Sized) else sum(1 for _ in rows)
            summaries[split] = _summary(survey(progress.track(rows, total, description=split), reader, options.workers))
    is_ok = not any(summary["bad_rows"] or summary["bad_files"] for summary in summaries.values())
    if options.json:
        print(json.dumps({"ok": is_ok, "splits": summaries}, indent=2))
    else:
        for split, summary in summaries.items():
            _show(split, summary)
    return 0 if is_ok else 1


def _summary(found: Survey) -> dict[str, Any]:
    counts = {"rows": found.rows, "videos": found.frames.total(), "images": found.image_tokens.total()}
    spreads = {name: _spread(getattr(found, name)) for name in _FIGURES}
    return counts | spreads | {"bad_rows": found.bad_rows, "bad_files": found.bad_files}


def _spread(values: Counter[int]) -> dict[str, int] | None:
    return {"least": min(values), "median": median_low(values.elements()), "most": max(values)} if values else None


def _show(split: str, summary: dict[str, Any]) -> None:
    for fault in (*summary["bad_rows"], *summary["bad_files"]):
        print(fault)
    counts = {name: summary[name] for name in ("rows", "videos", "images")}
    counts |= {name.replace("_", " "): len(summary[name]) for name in ("bad_rows", "bad_files")}
    print(f"{split}: " + ", ".join(f"{count:,} {name[:-1] if count == 1 else name}" for name, count in counts.items()))
    table = Table("", box=None, pad_edge=False)
    for heading in ("Least", "Median", "Most"):
        table.add_column(heading, justify="right")
    for name, label in _FIGURES.items():
        if summary[name]:
            table.add_row(label, *(f"{value:,}" for value in summary[name].values()))
    if table.row_count:
        Console(markup=False, highlight=False).print(table)

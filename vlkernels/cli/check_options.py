"""The flags of `vlkernels check`. Those about rows are the TRL command's, in either spelling."""

import os
from argparse import ArgumentParser
from dataclasses import fields
from typing import Any

from vlkernels.cli.values import count, pixels, rate
from vlkernels.data.options import RowOptions
from vlkernels.layout.limits import MAX_FRAMES

_MOST_WORKERS = 16  # by default, since each holds one video's frames
_PARSING: dict[str, dict[str, Any]] = {
    "media_columns": {"nargs": "+"},
    "frames": {"type": count(1, MAX_FRAMES)},
    "sample_fps": {"type": rate},
    "max_pixels": {"type": pixels},
}


def add_check_options(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder, a data file or a hub name")
    parser.add_argument("--config", help="the name of one of the dataset's configurations")
    parser.add_argument("--split", help="check only this split (default: all)")
    parser.add_argument(
        "--model", help="a hub name or a folder, whose processor sizes the frames and counts the tokens"
    )
    for option in fields(RowOptions):
        flags = dict.fromkeys((f"--{option.name.replace('_', '-')}", f"--{option.name}"))
        meaning = option.metadata["help"]
        parser.add_argument(*flags, help=meaning[0].lower() + meaning[1:-1], **_PARSING.get(option.name, {}))
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    parser.add_argument("--workers", type=count(1, 1024), default=workers, help=f"files at a time (default: {workers})")
    parser.add_argument("--json", action="store_true", help="print only JSON on stdout")

"""The rows of a JSON, JSON Lines, CSV or TSV file, one at a time."""

import ast
import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from vlkernels.data.rows import names
from vlkernels.data.rows.columns import path_kind
from vlkernels.data.rows.names import standard_name

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d\d?)?")  # not 007, which is a name
_FILE_COLUMN = re.compile(r"(?:(.+)_)?file_name(s?)")

Placed = Iterator[tuple[str, Any]]  # rows, each with its place in the file


def read_table(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each row that is not empty, with the columns `data_file` and `data_place` added."""
    read = _csv_rows if path.suffix.lower() in (".csv", ".tsv") else _json_rows
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for place, row in read(file):
                if not isinstance(row, dict):
                    raise ValueError(f"{place} must be an object with a key for each column, got {type(row).__name__}")
                if not all(map(names.is_empty, row.values())):
                    row = _with_files(names.with_standard_names(row), is_metadata=path.stem.lower() == "metadata")
                    yield row | {names.FILE: str(path), names.PLACE: place}
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from error


def _with_files(row: dict[str, Any], is_metadata: bool) -> dict[str, Any]:
    """Turn `file_name` into `video` or `image`, and `clip_file_name` into `clip`, as `datasets` does for a folder."""
    if not is_metadata and row.keys() & names.MEDIA.keys():
        return row
    for name in list(row):
        if not (match := _FILE_COLUMN.fullmatch(name)) or (not is_metadata and match[1]):
            continue
        paths = row[name] if isinstance(row[name], list) else [] if names.is_empty(row[name]) else [row[name]]
        files = [{"bytes": None, "path": str(path).strip()} for path in paths]
        kind = next(filter(None, (path_kind(str(path)) for path in paths)), None)
        if kind or is_metadata:
            del row[name]
            column = match[1] or f"{kind or 'video'}{match[2]}"
            row[column] = files if match[2] or len(files) > 1 else next(iter(files), None)
    return row


def _json_rows(file: TextIO) -> Placed:
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    first_line = 1
    try:
        if is_array:
            yield from ((f"item {number}", row) for number, row in enumerate(json.load(file), start=1))
            return
        for first_line, line in enumerate(file, start=1):
            if line.strip():
                yield f"line {first_line}", json.loads(line.strip())
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {first_line + error.lineno - 1} is not JSON ({error.msg}, at column {error.colno}); "
            "write one whole object on each line, or one list of objects"
        ) from error


def _csv_rows(file: TextIO) -> Placed:
    """Read the file twice, since a column holds numbers only if each of its cells is one."""
    texts = {*names.PROMPTS, "file_name"}
    for _, row in _csv_cells(file):
        texts.update(name for name, text in row.items() if text and not _NUMBER.fullmatch(text))
    for place, row in _csv_cells(file):
        yield (
            place,
            {name: _value(text, name in texts and name not in names.KEYS["video"]) for name, text in row.items()},
        )


def _csv_cells(file: TextIO) -> Placed:
    file.seek(0)
    first = next((line for line in file if line.strip()), "")
    file.seek(0)
    lines = csv.reader(file, delimiter=max(",;\t|", key=first.count), skipinitialspace=True, strict=True)
    header: list[str] = []
    start = 1  # the line on which the next row begins
    try:
        for cells in lines:
            place, start, cells = f"line {start}", lines.line_num + 1, [cell.strip() for cell in cells]
            if not any(cells) or (not header and cells[0].startswith("sep=")):  # Excel's hint at the delimiter
                continue
            if not header:
                header = list(map(standard_name, cells))
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise ValueError(f"{place} has two columns named {twice[0]}; rename one")
            elif any(cells[len(header) :]):
                raise ValueError(
                    f"{place} has {len(cells)} cells, but the header has {len(header)} ({', '.join(header)}); "
                    f"start the file with its header, and quote a text that holds {lines.dialect.delimiter!r}"
                )
            else:
                cells += [""] * (len(header) - len(cells))
                yield place, {name: text for name, text in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise ValueError(f"line {start} cannot be read ({error}); close its quotes, and double those inside") from error


def _value(text: str, is_text: bool) -> object:
    if not is_text and _NUMBER.fullmatch(text):
        return json.loads(text)
    if re.match(r"""\[\s*["'{]""", text):  # a list of texts or of turns, as JSON or as pandas writes it
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(text)
    return text or None

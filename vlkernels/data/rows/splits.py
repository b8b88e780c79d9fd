"""Finding a dataset's rows by its name: a folder, a data file, or a repository on the Hub."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlkernels.data.rows.names import FILE, Row
from vlkernels.data.rows.tables import SUFFIXES, read_table

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

# The words in a path that name a split, as `datasets` reads them.
_SPLITS = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
    | dict.fromkeys(("test", "testing", "eval", "evaluation"), "test")
)
_SAVED = ("state.json", "dataset_dict.json")  # by `save_to_disk`


@dataclass(frozen=True)
class TableRows:
    """The rows of some data files, which each iteration reads anew."""

    files: list[Path]

    def __iter__(self) -> Iterator[Row]:
        is_empty = True
        for file in self.files:
            for row in read_table(file):
                is_empty = False
                yield row
        if is_empty:
            raise ValueError(f"{self.files[0]} holds no rows")


def read_splits(name: str | PathLike[str], config: str | None = None) -> dict[str, Iterable[Row]]:
    """Return the rows of each split, such as "train". JSON and CSV files are read as they are iterated.

    Args:
        name: a JSON, JSON Lines, CSV or TSV file, or a folder with such files. With `datasets` installed, also a
            Parquet file, an archive, or any folder or repository that it loads.
        config: the name of one of a repository's configurations.
    """
    return {**_tables(name, config)} or _from_datasets(name, config, streaming=False)


def load_splits(
    name: str | PathLike[str], config: str | None = None, streaming: bool = False
) -> dict[str, Dataset | IterableDataset]:
    """Return `read_splits`' rows as datasets for a trainer, in which every row has every column."""
    tables = _tables(name, config)
    return {split: _dataset(rows, streaming) for split, rows in tables.items()} or _from_datasets(
        name, config, streaming
    )


def _tables(name: str | PathLike[str], config: str | None) -> dict[str, TableRows]:
    """Find the JSON and CSV files of each split. There are none if the name is for `datasets` to read."""
    path = Path(name).expanduser().absolute()
    if path.suffix.lower() in (*SUFFIXES, ".parquet", ".zip") and not path.exists():
        raise FileNotFoundError(f"there is no data file at {name}; check the path")
    if not path.is_dir():
        return {"train": TableRows([path])} if path.suffix.lower() in SUFFIXES else {}
    card = path / "README.md"
    has_configs = config or (card.is_file() and b"\nconfigs:" in card.read_bytes())
    if has_configs or any((path / saved).exists() for saved in _SAVED):
        return {}
    files = _data_files(path, "**/metadata.*")
    if not files and not any(path.glob("*.parquet")) and not any(path.glob("data/*.parquet")):
        files = _data_files(path, "*") or _data_files(path, "data/*")
    by_split = defaultdict(list)
    for file in files:
        words = re.findall("[a-z]+", file.relative_to(path).as_posix().lower())
        by_split[next((_SPLITS[word] for word in words if word in _SPLITS), "")].append(file)
    unnamed = by_split.pop("", [])
    if unnamed and (not by_split or unnamed[0].stem == "metadata"):
        by_split["train"] += unnamed
    return {split: TableRows(files) for split, files in by_split.items()}


def _data_files(folder: Path, pattern: str) -> list[Path]:
    files = (file for file in folder.glob(pattern) if file.suffix.lower() in SUFFIXES)
    return sorted(file for file in files if not any(part[0] == "." for part in file.relative_to(folder).parts))


def _dataset(rows: TableRows, streaming: bool) -> Dataset | IterableDataset:
    """Keep each row as JSON text, since Arrow would refuse or change a column whose rows differ in type."""
    import datasets

    columns = list({name: None for row in rows for name in row})
    if streaming:
        return datasets.IterableDataset.from_generator(partial(_filled, rows, columns))
    texts = [json.dumps(row) for row in _filled(rows, columns)]
    features = datasets.Features(row=datasets.Value("large_string"))
    return datasets.Dataset.from_dict({"row": texts}, features).with_transform(partial(_parsed, columns))


def _filled(rows: TableRows, columns: list[str]) -> Iterator[Row]:
    for row in rows:
        yield {name: row.get(name) for name in columns}


def _parsed(columns: list[str], batch: dict[str, list[str]]) -> dict[str, list[Any]]:
    rows = list(map(json.loads, batch["row"]))
    return {name: [row[name] for row in rows] for name in columns}


def _from_datasets(
    name: str | PathLike[str], config: str | None, streaming: bool
) -> dict[str, Dataset | IterableDataset]:
    if find_spec("datasets") is None:
        raise ValueError(
            f"{name} is no JSON or CSV file, nor a folder with one; check the path or, for Parquet, archives and "
            "the Hub, run pip install datasets"
        )
    from datasets import load

    path = Path(name).expanduser().absolute()
    if not path.exists():
        return dict(load.load_dataset(str(name), config, streaming=streaming))
    if path.is_file():
        splits = load.load_dataset(str(path.parent), data_files=path.name, streaming=streaming)
    elif any((path / saved).exists() for saved in _SAVED):
        splits = load.load_from_disk(str(path))
    else:
        splits = load.load_dataset(str(path), config, streaming=streaming)
    splits = splits if isinstance(splits, dict) else {"train": splits}
    return {split: _with_origin(rows, str(path)) for split, rows in splits.items()}


def _with_origin(rows: Dataset | IterableDataset, origin: str) -> Dataset | IterableDataset:
    if not hasattr(rows, "__len__"):
        return rows.map(partial(dict, **{FILE: origin}))
    return rows if FILE in rows.column_names else rows.add_column(FILE, [origin] * len(rows))

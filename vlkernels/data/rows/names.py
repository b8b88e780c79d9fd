"""The names that datasets give their columns."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from vlkernels.data.chat_parts import SAMPLING_KEYS, SIZE_KEYS

Row = Mapping[str, Any]

# In each, the first that a row fills is taken.
PROMPTS = ("prompt", "messages", "conversations", "conversation", "problem", "question", "query")
SOLUTIONS = ("solution", "answer", "answers", "ground_truth", "reward_model.ground_truth", "response", "completion")
WITH_SOLUTIONS = (*SOLUTIONS, "messages", "conversations", "conversation")
THOUGHTS = ("reasoning", "process")
MEDIA = {"video": "video", "videos": "video", "image": "image", "images": "image"}
# These count as keys of the row's parts. Columns named fps and num_frames describe the clip instead.
KEYS = {
    "video": {*SAMPLING_KEYS, *SIZE_KEYS, "raw_fps"} - {"fps", "num_frames"},
    "image": set(SIZE_KEYS) - {"total_pixels"},
}
FILE, PLACE = "data_file", "data_place"  # where a row was read, as in "train.jsonl" and "line 7"

_OTHERS = ("fps", "file_name", "file_names", "path", "data_type", "options", "system", "history", "tools")
_KNOWN = {name.replace("_", ""): name for name in (*PROMPTS, *SOLUTIONS, *THOUGHTS, *MEDIA, *KEYS["video"], *_OTHERS)}


@lru_cache(maxsize=1024)
def standard_name(name: str) -> str:
    """Return a column's name as it is spelled here, so `file_name` for `File Name`. An unknown one keeps its case."""
    return _KNOWN.get(re.sub(r"[\s_-]", "", name).lower(), name.strip())


def with_standard_names(row: Row) -> dict[str, Any]:
    return {name if standard_name(name) in row else standard_name(name): value for name, value in row.items()}


def is_empty(value: object) -> bool:
    """Tell whether a cell holds nothing. A table's empty cell may have become NaN."""
    if isinstance(value, str):
        return not value.strip()
    return (
        value is None
        or (isinstance(value, list | tuple) and not value)
        or (isinstance(value, float) and value != value)
    )


def cell(row: Row, name: str) -> Any:
    """Return a column's value, or None. A dot reaches inside a column, as in `reward_model.ground_truth`."""
    outer, _, inner = name.partition(".")
    if name not in row and inner and isinstance(row.get(outer), Mapping):
        return cell(row[outer], inner)
    return None if is_empty(row.get(name)) else row[name]


def place_of(row: Row, index: int) -> str:
    """Say where to find the row that has this index in its dataset."""
    return f"{row[FILE]}, {row[PLACE]}" if row.get(PLACE) else f"row {index} (counting from 0)"

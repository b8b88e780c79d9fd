"""Where a row's relative paths start."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vlkernels.data.video.sources import is_present

SOURCE_KEYS = ("video", "image", "video_url", "image_url", "url", "path")  # under which a part holds its data


def resolved(source: Any, roots: Sequence[str]) -> Any:
    """Return a video or an image with each relative path in it joined to the first root that has that file.

    If none has it, that is the first root, so that an error names where the file was expected.
    """
    if isinstance(source, Mapping):
        if source.get("bytes"):
            return source
        return {key: resolved(value, roots) if key in SOURCE_KEYS else value for key, value in source.items()}
    if isinstance(source, list | tuple):
        return [resolved(one, roots) for one in source]
    if not isinstance(source, str | os.PathLike) or not (path := os.fsdecode(source)):
        return source
    if "://" in path or path.startswith(("data:", "~")):
        return source
    spellings = dict.fromkeys([path, path.strip().replace("\\", "/")])  # the second, if it was written on Windows
    paths = [os.path.join(root, spelling.removeprefix("./")) for root in roots for spelling in spellings]
    return paths[0] if len(set(paths)) == 1 else next(filter(is_present, paths), paths[0])


def files_of(source: object) -> Iterator[object]:
    """Yield a video's or an image's own data: one path, bytes or object, or one for each frame."""
    if isinstance(source, Mapping):
        yield from files_of(next((source[key] for key in ("bytes", *SOURCE_KEYS) if source.get(key) is not None), None))
    elif isinstance(source, list | tuple):
        for one in source:
            yield from files_of(one)
    else:
        yield source


def path_of(file: object) -> str | None:
    """Return the path or URL of a file, unless it is in memory."""
    is_path = isinstance(file, os.PathLike) or (isinstance(file, str) and not file.startswith("data:"))
    return str(file) if is_path else None

"""Which of a dataset's columns hold the videos and images that the model sees, and which would be ignored."""

import mimetypes
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import datasets
from PIL import Image

from vlkernels.data.video.video import Video

Row = Mapping[str, Any]

USUAL_COLUMNS = {"video": "video", "videos": "video", "image": "image", "images": "image"}
_ABOUT_MEDIA = re.compile("video|clip|movie|frame|im(age|g)|photo|picture|screenshot|media|path|file|url", re.I)
_CHOOSE = "name the columns that the model is to see in media_columns (--media_columns), or '' for none"


class MediaColumns:
    """The columns that the user chose. By default they are the usual four, or else those of type Video or Image."""

    def __init__(self, chosen: Sequence[str] | None) -> None:
        names = [chosen] if isinstance(chosen, str) else chosen
        self._chosen = None if names is None else [name for name in names if name]  # a flag cannot take an empty list
        self._typed: dict[str, str] = {}  # the kind of each column whose feature is a Video or an Image

    def undecoded(self, dataset: Any) -> Any:
        """Note a dataset's typed columns, and give it files in place of the decoder that it would open for a row."""
        if isinstance(dataset, dict):
            return type(dataset)({name: self.undecoded(split) for name, split in dataset.items()})
        for name, feature in (getattr(dataset, "features", None) or {}).items():
            listed = getattr(feature, "feature", None)
            if isinstance(one := listed or feature, datasets.Video | datasets.Image):
                self._typed[name] = "video" if isinstance(one, datasets.Video) else "image"
            if isinstance(one, datasets.Video) and one.decode:
                files = datasets.Video(decode=False)
                dataset = dataset.cast_column(name, datasets.List(files) if listed else files)
        return dataset

    def names(self, row: Row) -> list[str]:
        """List the row's media columns, with those that are empty in this row."""
        if self._chosen is None:
            others = [name for name in row if name in self._typed or _decoded_kind(row[name])]
            return [name for name in dict.fromkeys([*USUAL_COLUMNS, *others]) if name in row and name != "prompt"]
        if missing := [name for name in self._chosen if name not in row]:
            raise ValueError(f"media_columns names {', '.join(missing)}, but the columns are {list(row)}")
        return self._chosen

    def media(self, row: Row) -> dict[str, list[tuple[str, Any]]]:
        """List the row's videos and its images, each with the name of its column."""
        filled = [name for name in self.names(row) if not _is_empty(row[name])]
        others = [name for name in filled if name not in USUAL_COLUMNS]
        if self._chosen is None and others and others != filled:  # such as a mask for the reward, beside the image
            raise ValueError(f"the columns {', '.join(filled)} all hold media, which may not all be input; {_CHOOSE}")
        found: dict[str, list[tuple[str, Any]]] = {"video": [], "image": []}
        for name in filled:
            kind, value = self._kind(name, row[name]), row[name]
            is_one = not isinstance(value, list | tuple) or (name == "video" and _kind_of(value) != "video")
            earlier = [source for column, source in found[kind] if {name, column} <= USUAL_COLUMNS.keys()]
            found[kind] += [(name, one) for one in ([value] if is_one else value) if not _is_among(one, earlier)]
        return found

    def refuse_ignored(self, row: Row, read: set[str], shown: Mapping[str, list[Any]]) -> None:
        """Raise for a column that was not `read`, and holds other media than the model is `shown`."""
        if self._chosen is not None:
            return
        stems = {_stem(path) for sources in shown.values() for source in sources for path in _paths(source)}
        for name in (name for name in row if name not in read and name != "prompt"):
            is_unread = name not in USUAL_COLUMNS and name in self.names(row) and not _is_empty(row[name])
            paths = [path for path in _paths(row[name]) if _stem(path) not in stems and _is_input(name, path, shown)]
            if paths or (is_unread and not any(_stem(path) in stems for path in _paths(row[name]))):
                held = paths[0] if paths else "media"
                raise ValueError(f"the column {name} holds {held}, which the model would not see; {_CHOOSE}")

    def _kind(self, name: str, value: Any) -> str:
        if kind := USUAL_COLUMNS.get(name) or self._typed.get(name) or _kind_of(value):
            return kind
        raise ValueError(f"the column {name} could hold videos or images; rename it to video or image")


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple) and not value)


def _is_among(source: Any, others: list[Any]) -> bool:
    """Tell whether another column has given this already, as `video` often repeats the first of `videos`."""
    return isinstance(source, str | bytes | Mapping | Image.Image) and any(
        type(other) is type(source) and other == source for other in others
    )


def _decoded_kind(value: Any) -> str | None:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return "video" if isinstance(first, Video) else "image" if isinstance(first, Image.Image) else None


def _kind_of(value: Any) -> str | None:
    return _decoded_kind(value) or next(map(_path_kind, _paths(value)), None)


def _path_kind(path: str) -> str | None:
    suffix = os.path.splitext(path.partition("?")[0])[1].lower()
    kind = (mimetypes.guess_type(f"name{suffix}")[0] or "").partition("/")[0] if suffix[1:].isalnum() else ""
    if kind in ("video", "image"):
        return kind
    return "video" if suffix in (".mkv", ".flv", ".m4v", ".wmv") or os.path.isdir(path) else None


def _paths(value: Any) -> Iterator[str]:
    """Yield every string in a value that is short enough for a path or a URL."""
    if isinstance(value, str | os.PathLike):
        if 0 < len(path := os.fsdecode(value)) < 4096:
            yield path
    elif isinstance(value, Mapping | list | tuple):
        for one in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(one, int | float):
                yield from _paths(one)
    elif isinstance(value, Image.Image):
        yield from _paths(getattr(value, "filename", None))


def _stem(path: str) -> str:
    return PurePath(path).stem


def _is_input(column: str, path: str, shown: Mapping[str, list[Any]]) -> bool:
    """Tell a medium's path from a label that only looks like one, such as the name that an embedded image once had."""
    if (kind := _path_kind(path)) is None:
        return False
    if os.path.isfile(path):
        return True
    is_named_so = bool(_ABOUT_MEDIA.search(column))
    if os.path.isdir(path):
        return is_named_so and not shown["video"] and any(_path_kind(name) == "image" for name in os.listdir(path))
    return is_named_so and not shown[kind]

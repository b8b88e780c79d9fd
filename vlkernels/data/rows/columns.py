"""Which of a dataset's columns hold the videos and images that the model sees, and which would be ignored."""

import mimetypes
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from PIL import Image

from vlkernels.data.rows.names import MEDIA, Row, is_empty, standard_name
from vlkernels.data.rows.paths import resolved
from vlkernels.data.video.video import Video

_ABOUT_MEDIA = re.compile("video|clip|movie|frame|im(age|g)|photo|picture|screenshot|media|path|file|url", re.I)
_CHOOSE = "name the columns that the model is to see in media_columns (--media_columns), or '' for none"


class MediaColumns:
    """The columns that the user chose. By default they are the usual four, or else those of type Video or Image."""

    def __init__(self, chosen: Sequence[str] | None) -> None:
        names = [chosen] if isinstance(chosen, str) else chosen
        # A flag cannot take an empty list, so it takes an empty name.
        self._chosen = None if names is None else [standard_name(name) for name in names if name]
        self.typed: dict[str, str] = {}  # the kind of each column whose feature is a Video or an Image

    def names(self, row: Row) -> list[str]:
        """List the row's media columns, with those that are empty in this row."""
        if self._chosen is None:
            others = [name for name in row if name in self.typed or _own_kind(row[name]) or _stated_kind(name, row)]
            return [name for name in dict.fromkeys([*MEDIA, *others]) if name in row and name != "prompt"]
        if missing := [name for name in self._chosen if name not in row]:
            raise ValueError(f"media_columns names {', '.join(missing)}, but the columns are {list(row)}")
        return self._chosen

    def media(self, row: Row) -> dict[str, list[tuple[str, object]]]:
        """List the row's videos and its images, each with the name of its column."""
        filled = [name for name in self.names(row) if not _holds_nothing(row[name])]
        others = [name for name in filled if name not in MEDIA]
        if self._chosen is None and others and others != filled:  # such as a mask for the reward, beside the image
            raise ValueError(f"the columns {', '.join(filled)} all hold media, which may not all be input; {_CHOOSE}")
        found: dict[str, list[tuple[str, object]]] = {"video": [], "image": []}
        for name in filled:
            kind, value = self.kind(name, row), row[name]
            is_one = not isinstance(value, list | tuple) or (kind == "video" and _are_frames(name, value))
            earlier = [source for column, source in found[kind] if {name, column} <= MEDIA.keys()]
            found[kind] += [(name, one) for one in ([value] if is_one else value) if not _is_among(one, earlier)]
        return found

    def kind(self, name: str, row: Row) -> str:
        if kind := MEDIA.get(name) or self.typed.get(name) or _stated_kind(name, row) or _kind_of(row[name]):
            return kind
        raise ValueError(f"the column {name} could hold videos or images; rename it to video or image")

    def refuse_ignored(self, row: Row, read: set[str], shown: Mapping[str, list[object]], roots: list[str]) -> None:
        """Raise for a column that was not `read`, and holds other media than the model is `shown`."""
        if self._chosen is not None:
            return
        if not is_empty(row.get("audios")):
            raise ValueError(f"the column audios holds sound, which the model would not hear; {_CHOOSE}")
        stems = {_stem(path) for sources in shown.values() for source in sources for path in _paths(source)}
        media_names = self.names(row)
        for name in (name for name in row if name not in read):
            paths = list(_paths(row[name]))
            is_unread = name not in MEDIA and name in media_names and not _holds_nothing(row[name])
            unseen = [path for path in paths if _is_input(name, path, shown, roots) and _stem(path) not in stems]
            if unseen or (is_unread and not any(_stem(path) in stems for path in paths)):
                held = unseen[0] if unseen else "media"
                raise ValueError(f"the column {name} holds {held}, which the model would not see; {_CHOOSE}")


def path_kind(path: str) -> str | None:
    """Tell "video" or "image" by a path's suffix."""
    suffix = os.path.splitext(path.partition("?")[0].partition("::")[0].strip())[1].lower()
    kind = (mimetypes.guess_type(f"name{suffix}")[0] or "").partition("/")[0] if suffix[1:].isalnum() else ""
    if kind in ("video", "image"):
        return kind
    return "video" if suffix in (".mkv", ".flv", ".m4v", ".wmv") else None


def is_stored_file(value: object) -> bool:
    """Tell whether this is a file as `datasets` gives one that it has not decoded."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def _holds_nothing(value: object) -> bool:
    return is_empty(value) or (isinstance(value, Mapping) and all(map(is_empty, value.values())))


def _is_among(source: object, others: list[object]) -> bool:
    """Tell whether another column has given this already, as `video` often repeats the first of `videos`."""
    return isinstance(source, str | bytes | Mapping | Image.Image) and any(
        type(other) is type(source) and other == source for other in others
    )


def _are_frames(name: str, values: Sequence[object]) -> bool:
    """Tell a list of one video's frames from a list of videos."""
    if isinstance(values[0], list | tuple) or (isinstance(values[0], Mapping) and "video" in values[0]):
        return False
    kind = _kind_of(values)
    return kind != "video" if name == "video" else kind == "image" and not str(values[0]).lower().endswith(".gif")


def _stated_kind(name: str, row: Row) -> str | None:
    """Read Video-R1's `data_type`, which says what its `path` is."""
    kind = str(row.get("data_type")).strip().lower()
    return kind if name == "path" and kind in ("video", "image") and not row.keys() & MEDIA.keys() else None


def _own_kind(value: object) -> str | None:
    """Tell the kind of a value that is media whatever its column's name: a picture, a video, or a stored file."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    if is_stored_file(first):
        return next(map(path_kind, _paths(first)), None)
    return "video" if isinstance(first, Video) else "image" if isinstance(first, Image.Image) else None


def _kind_of(value: object) -> str | None:
    kinds = (path_kind(path) or ("video" if os.path.isdir(path) else None) for path in _paths(value))
    return _own_kind(value) or next(filter(None, kinds), None)


def _paths(value: object) -> Iterator[str]:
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
    return PurePath(path.partition("::")[0].replace("\\", "/")).stem


def _is_input(column: str, path: str, shown: Mapping[str, list[object]], roots: list[str]) -> bool:
    """Tell a medium's path from a label that only looks like one, such as the name that an embedded image once had."""
    is_named_so = bool(_ABOUT_MEDIA.search(column))
    if kind := path_kind(path):
        return os.path.isfile(resolved(path, roots)) or (is_named_so and not shown[kind])
    if not is_named_so or shown["video"] or not os.path.isdir(folder := resolved(path, roots)):
        return False
    return any(path_kind(name) == "image" for name in os.listdir(folder))

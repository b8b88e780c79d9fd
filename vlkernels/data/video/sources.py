"""What a caller may name as a video or an image."""

import os
import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO, TextIOBase
from pathlib import Path
from typing import IO, TypeGuard
from urllib.parse import unquote

from vlkernels.data.video.archives import ARCHIVE_ERRORS, Member, member_at

FileSource = str | os.PathLike[str] | bytes | IO[bytes]


class MediaError(ValueError):
    """A video or an image cannot be read, as when it is missing or damaged. The message names it."""


class MissingVideoError(FileNotFoundError, MediaError):
    """Caught as either, since it is both a missing file and bad input."""


class ForbiddenVideoError(PermissionError, MediaError):
    """Likewise, for a file that this user may not read."""


@dataclass(frozen=True)
class File:
    """Encoded data that can be read many times."""

    content: Path | IO[bytes]
    name: str  # for messages

    @contextmanager
    def reading(self) -> Iterator[IO[bytes]]:
        """Open it at its first byte. A caller's file object is left open, and where it was."""
        if isinstance(self.content, Path):
            with self.content.open("rb") as stream:
                yield stream
            return
        position = self.content.tell()
        try:
            self.content.seek(0)
            yield self.content
        finally:
            self.content.seek(position)


def is_file(source: object) -> TypeGuard[FileSource]:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read")


def file_of(source: FileSource, expected: str) -> File:
    """Find the file of a path, a file:// or data: URL, bytes or a file object. `expected` names the kind in errors."""
    if isinstance(source, str) and source.startswith("data:") and ";base64," in source:
        source = b64decode(source.partition(",")[2])
    if isinstance(source, str | os.PathLike):
        return _named_file(os.fsdecode(source), expected)
    if isinstance(source, bytes | bytearray | memoryview):
        return File(BytesIO(source), f"the {expected} in these {len(source):,} bytes")
    name = str(getattr(source, "name", None) or f"the {type(source).__name__}")
    if isinstance(source, TextIOBase):
        raise TypeError(f"{name} is open as text; open it with 'rb'")
    return File(source if hasattr(source, "seekable") and source.seekable() else BytesIO(source.read()), name)


def is_present(name: str) -> bool:
    """Tell whether a path or a URL leads to a local file or folder, or to a file in a local archive."""
    try:
        return _find(name) is not None
    except (OSError, ValueError, *ARCHIVE_ERRORS):
        return False


def _named_file(name: str, expected: str) -> File:
    try:
        found = _find(name)
        if isinstance(found, Member):
            return File(BytesIO(found.read()), name)
        if found is not None and not os.access(found, os.R_OK):
            raise PermissionError
    except PermissionError as error:
        raise ForbiddenVideoError(f"{name} may not be read by this user; change its permissions") from error
    except (OSError, *ARCHIVE_ERRORS) as error:
        raise MediaError(f"{name} cannot be read ({error}); check the path, or copy the file again") from error
    if found is not None:
        return File(found, str(found))
    if "://" in name and not re.match("file://|(zip|tar)://.*::/", name, re.IGNORECASE):
        raise MissingVideoError(f"{name} is not local, and nothing is downloaded; fetch it, and pass its path or bytes")
    raise MissingVideoError(f"there is no {expected} at {name}; check the path")


def _find(name: str) -> Path | Member | None:
    if inside := re.fullmatch("(?:zip|tar)://(.+?)::(.+)", name):  # as `datasets` names an archive's file
        return _find(f"{inside[2]}/{inside[1]}")
    spellings = [name]
    if name.lower().startswith("file://"):  # Path.as_uri escapes the path, and people often do not
        path = name[len("file://") :]
        spellings = [unquote(path.removeprefix("localhost") if path.startswith("localhost/") else path), path]
    for found in (Path(os.path.expanduser(spelling)) for spelling in spellings if spelling):
        if found.is_file() or found.is_dir():
            return found
        if member := member_at(found):
            return member
    return None

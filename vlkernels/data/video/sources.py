"""What a caller may name as a video or an image."""

import os
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO, TextIOBase
from pathlib import Path
from typing import IO, TypeGuard
from urllib.parse import unquote

FileSource = str | os.PathLike[str] | bytes | IO[bytes]


class MissingVideoError(FileNotFoundError, ValueError):
    """Caught as either, since it is both a missing file and bad input."""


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
        path = _existing(os.fsdecode(source), expected)
        return File(path, str(path))
    if isinstance(source, bytes | bytearray | memoryview):
        return File(BytesIO(source), f"the {expected} in these {len(source):,} bytes")
    name = str(getattr(source, "name", None) or f"the {type(source).__name__}")
    if isinstance(source, TextIOBase):
        raise TypeError(f"{name} is open as text; open it with 'rb'")
    return File(source if hasattr(source, "seekable") and source.seekable() else BytesIO(source.read()), name)


def _existing(name: str, expected: str) -> Path:
    spellings = [name]
    if name.lower().startswith("file://"):  # Path.as_uri escapes the path, and people often do not
        path = name[len("file://") :]
        spellings = [unquote(path.removeprefix("localhost") if path.startswith("localhost/") else path), path]
    for spelling in spellings:
        if spelling and ((found := Path(spelling).expanduser()).is_dir() or found.is_file()):
            return found
    if "://" in name and len(spellings) == 1:
        raise MissingVideoError(f"{name} is not local, and nothing is downloaded; fetch it, and pass its path or bytes")
    raise MissingVideoError(f"there is no {expected} at {name}; check the path")

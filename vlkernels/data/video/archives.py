"""Files inside a ZIP or tar archive, named as in `clips.zip/a.mp4`. Each archive is listed once in a process."""

import os
import tarfile
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path
from posixpath import normpath
from typing import IO, NamedTuple, cast

ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError)  # the last for a password
_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz")


class Member(NamedTuple):
    archive: Path
    name: str

    def read(self) -> bytes:
        opened, members = _listed(self.archive)
        info = members[self.name]
        if isinstance(info, zipfile.ZipInfo) and opened is not None:
            return opened.read(info)
        with tarfile.open(self.archive) as archive:  # anew, since threads cannot share one
            return cast(IO[bytes], archive.extractfile(cast(tarfile.TarInfo, info))).read()


def member_at(path: Path) -> Member | None:
    """Find the file that a path names, if it leads through an archive."""
    for archive in path.parents:
        if archive.name.lower().endswith(_SUFFIXES) and archive.is_file():
            name = normpath(path.relative_to(archive).as_posix())
            return Member(archive, name) if name in _listed(archive)[1] else None
    return None


_Listing = tuple[zipfile.ZipFile | None, dict[str, zipfile.ZipInfo | tarfile.TarInfo]]


def _listed(archive: Path) -> _Listing:
    return _list(archive.absolute(), archive.stat().st_mtime_ns, os.getpid())  # a fork would share the file's position


@lru_cache(maxsize=64)
def _list(archive: Path, *_: int) -> _Listing:
    if archive.suffix.lower() == ".zip":
        opened = zipfile.ZipFile(archive)
        return opened, {normpath(info.filename): info for info in opened.infolist() if not info.is_dir()}
    with tarfile.open(archive) as tar:
        return None, {normpath(info.name): info for info in tar if info.isfile()}

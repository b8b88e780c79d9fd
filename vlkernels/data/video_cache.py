"""Decoded videos that are kept for their next use, in bounded memory."""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from math import inf
from pathlib import Path
from threading import Lock
from urllib.parse import unquote

import xxhash

from vlkernels.data.video.video import Video
from vlkernels.memory.quantities import size_in_bytes


def cache_bytes(size: object, name: str) -> int:
    """Read the size of a cache as a user gives it. `name` is the option's."""
    count = size_in_bytes(size, bare_unit=1) if isinstance(size, str) else size
    if isinstance(count, bool) or not isinstance(count, int | float) or not (count == 0 or 1024 <= count < inf):
        raise ValueError(f"{name} must be a number of bytes, a size such as '4GiB', or 0 to keep nothing; got {size!r}")
    return int(count)


class VideoCache:
    """The most recently used videos, up to `max_bytes` of frames. Threads may share it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.bytes = max_bytes, 0
        self._videos: OrderedDict[Hashable, Video] = OrderedDict()  # the least recently used comes first
        self._lock = Lock()

    def get(self, key: Hashable) -> Video | None:
        with self._lock:
            if key in self._videos:
                self._videos.move_to_end(key)
            return self._videos.get(key)

    def put(self, key: Hashable, video: Video) -> None:
        with self._lock:
            if key in self._videos or video.frames.nbytes > self.max_bytes:
                return
            self._videos[key] = video
            self.bytes += video.frames.nbytes
            while self.bytes > self.max_bytes:
                self.bytes -= self._videos.popitem(last=False)[1].frames.nbytes


class HeldVideos:
    """The videos of one generation. Each is decoded once at most, even if the cache has no room for it.

    It is `chat_prompt`'s `known`. Threads may share it, as long as they read different videos.
    """

    def __init__(self, cache: VideoCache) -> None:
        self._cache = cache
        self._videos: dict[Hashable, Video] = {}
        self._decoded: list[int] = []  # the frames of each video that the cache did not have

    def get_or_read(self, source: object, settings_key: str, read: Callable[[], Video]) -> Video:
        """Return the frames that `read` gives, unless they are known for this source as it is now."""
        version = version_of(source)  # before reading, so that a change meanwhile is noticed the next time
        key = (version, settings_key) if version is not None else object()
        video = self._videos.get(key) or self._cache.get(key)
        if video is None:
            video = read()
            self._decoded.append(len(video.frames))
            if version is not None:
                self._cache.put(key, video)
        self._videos[key] = video
        return video

    @property
    def frames(self) -> int:
        return sum(len(video.frames) for video in list(self._videos.values()))

    @property
    def decoded_frames(self) -> int:
        return sum(self._decoded)


def version_of(source: object) -> Hashable | None:
    """Return what tells a video or an image from others, and from itself after a change. It opens no file.

    Bytes go by their digest, and files by their names, sizes and times. Pixels in memory and open files give None.
    """
    if isinstance(source, bytes):
        return xxhash.xxh3_128_digest(source)
    if isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
        return xxhash.xxh3_128_digest(name.encode()) if name.startswith("data:") else (name, _stamps(name))
    if isinstance(source, list | tuple):
        versions = tuple(map(version_of, source))
        return None if None in versions else versions
    return None


def _stamps(name: str) -> tuple[Hashable, ...]:
    """Return the size and times of a file, of the archive that holds it, or of each file of a folder."""
    local = name.rpartition("::")[2].removeprefix("file://")  # of a URL as `datasets` or `Path.as_uri` writes it
    for spelling in (name, local, unquote(local.removeprefix("localhost"))):
        path = Path(os.path.expanduser(spelling))
        with suppress(OSError, ValueError):
            files = sorted(path.iterdir()) if path.is_dir() else [one for one in (path, *path.parents) if one.is_file()]
            if files:
                return tuple((one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in map(os.stat, files))
    return ()

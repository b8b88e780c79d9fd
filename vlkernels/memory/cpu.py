"""How much CPU memory this process can still take, on the machine and within its container's limit."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By version of cgroups: the files of the limit and of the usage, and the prefix of counts that include subgroups.
_NAMES = {1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"), 2: ("memory.max", "memory.current", "")}


def available_cpu_bytes() -> int:
    """Return the least room under any limit. psutil alone sees the whole machine, even from inside a container."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    for folder, version in _cgroups():
        limit_file, usage_file, prefix = _NAMES[version]
        with suppress(OSError, ValueError):  # a group that is not visible here, or whose limit is "max"
            limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            # Reading videos fills the page cache, which counts as used but is given up on demand.
            page_cache = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            yield limit - usage + page_cache


def _cgroups() -> Iterator[tuple[Path, int]]:
    """Yield this process's memory cgroups and all above them: Slurm limits a job, and Docker the visible root."""
    with suppress(OSError):  # only Linux has them
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                root, version = (_CGROUPS / "memory", 1) if controllers else (_CGROUPS, 2)
                path = PurePosixPath(name.lstrip("/"))
                yield from ((root / group, version) for group in (path, *path.parents))

"""The variables that switch vlkernels on in processes that a framework starts itself. An empty one counts as unset."""

import os
from collections.abc import Callable

from vlkernels.layout.limits import whole_number

_SWITCH = {"": False, "0": False, "false": False, "1": True, "true": True}


def enabled() -> bool:
    """Read `VLKERNELS_ENABLE`."""
    value = os.environ.get("VLKERNELS_ENABLE", "")
    if (switch := _SWITCH.get(value.strip().lower())) is None:
        raise ValueError(f"VLKERNELS_ENABLE must be 1 or 0, got {value!r}")
    return switch


def vision_chunk() -> int | None:
    """Read `VLKERNELS_VISION_CHUNK`, in patches."""
    return _count("VLKERNELS_VISION_CHUNK", "patches, such as 8192")


def pack_samples() -> int | None:
    """Read `VLKERNELS_PACK_SAMPLES`, the most sequences that a trainer runs as one pack."""
    return _count("VLKERNELS_PACK_SAMPLES", "samples, such as 8")


def encoded_frames() -> int | None:
    """Read `VLKERNELS_ENCODED_GIB`, each rank's CPU memory for encoded frames, in bytes."""
    value = os.environ.get("VLKERNELS_ENCODED_GIB", "").strip()
    if value and not value.replace(".", "", 1).isdecimal():
        raise ValueError(f"VLKERNELS_ENCODED_GIB must be a number of GiB, such as 8, or 0 to keep none; got {value!r}")
    return int(float(value) * 2**30) if value else None


def validate() -> None:
    """Refuse a bad value at launch, and not later in a worker."""
    for read in (vision_chunk, pack_samples, encoded_frames):
        read()


def _count(name: str, of_what: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if not value:
        return None
    if not value.isdecimal() or int(value) < 1:
        raise ValueError(f"{name} must be a positive number of {of_what}, got {value!r}")
    return int(value)


def switch_on(install: Callable[[int | None], None], chunk: int | None) -> None:
    """Install a plugin here and, if that succeeds, set the variables that install it in child processes."""
    chunk = vision_chunk() if chunk is None else whole_number(chunk, "vision_chunk", least=1)
    install(chunk)
    os.environ.update(VLKERNELS_ENABLE="1", VLKERNELS_VISION_CHUNK=str(chunk or ""))

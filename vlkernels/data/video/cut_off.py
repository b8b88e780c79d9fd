"""Telling a file that was cut off, which often decodes without an error, from one whose header miscounts."""

import os
from typing import IO

import av

from vlkernels.data.video.sources import File
from vlkernels.data.video.streams import container_of, damaged, has_loose_clock, open_container

_SLACK_SECONDS = 0.5  # how much shorter than its header says a whole file may be, where no size confirms the loss


def stated_seconds(stream: av.VideoStream) -> float:
    """Return where the header says that the file ends, or 0 if that proves nothing."""
    container = container_of(stream)
    if has_loose_clock(container) or ("mp4" in container.format.name and len(stream.index_entries) <= stream.frames):
        return 0  # an MP4's table of samples has been held against its size
    if container.format.name in ("avi", "ivf"):  # FFmpeg scales an AVI's duration to the bytes that are there
        return float(stream.frames * (stream.time_base or 0))
    return (container.duration or 0) / av.time_base


def check_length(file: File, end: float, stated: float, fps: float) -> None:
    """Refuse a file whose pictures end early, at `end` seconds, unless all its bytes are there."""
    if end >= stated - 1.5 / fps:
        return
    with open_container(file) as container:
        kind = container.format.name
    with file.reading() as stream:
        stated_bytes = _flv_bytes(file) if kind == "flv" else _stated_bytes(kind, stream)
        length = stream.seek(0, os.SEEK_END)
        stream.seek(max(0, length - 256))
        unfilled = not any(stream.read())  # a download that reserved its space
    if stated_bytes is None:
        with open_container(file) as container:  # the sound may go on after the pictures
            timed = (packet for packet in container.demux() if packet.pts is not None)
            end = max((float(((p.pts or 0) + (p.duration or 0)) * p.time_base) for p in timed), default=end)
    if end < stated - max(_SLACK_SECONDS, 2 / fps) if stated_bytes is None else stated_bytes > length or unfilled:
        raise damaged(file, f"it ends after {end:.1f} of {stated:.1f} seconds")


def _flv_bytes(file: File) -> int | None:
    with open_container(file, flv_full_metadata="1") as container:  # PyAV warns of this option on any other format
        size = container.metadata.get("filesize", "")
    return int(size) if size.isdigit() and int(size) else None


def _stated_bytes(kind: str, stream: IO[bytes]) -> int | None:
    """Find where the outermost element ends: 0 if it was written to a pipe, and None if the format has none."""
    if kind == "avi":
        end = 0
        while (head := stream.read(8))[:4] == b"RIFF" and head[4:] != b"\xff" * 4:
            end = stream.seek(end + 8 + int.from_bytes(head[4:], "little"))
        return end
    if "matroska" in kind:
        size = stream.read(1024).partition(b"\x18\x53\x80\x67")  # the segment's id, then its size
        if not size[2]:
            return None
        width = 9 - size[2][0].bit_length()
        value = int.from_bytes(size[2][:width], "big") - 2 ** (7 * width)
        return 0 if value == 2 ** (7 * width) - 1 else len(size[0]) + 4 + width + value
    return None

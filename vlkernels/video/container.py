"""A video file, through PyAV: one pass over the packets for the frames' times, then decoding what is wanted."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from einops import rearrange

from vlkernels.video.video import Choose, Outline, Resize, Video, describe, frame_buffer

_SLACK_SECONDS = 0.5  # how much shorter than its header says a whole file may be


class _UnreliableIndex(Exception):
    """The packets do not say which frames the decoder will give."""


@dataclass(frozen=True)
class _Index:
    ticks: list[int]  # each frame's presentation time, ascending
    keyframes: list[int]  # the ticks that decoding can start from
    tick: Fraction  # in seconds
    stated_fps: float


def read_container(path: Path, choose: Choose, resize: Resize | None) -> Video:
    try:
        index = _index_packets(path)
        try:
            return _read(path, index, choose, resize, _frames_by_seeking)
        except _UnreliableIndex:
            return _read(path, _index_frames(path, index), choose, resize, _frames_in_order)
    except av.FFmpegError as error:
        raise _damaged(path, error.strerror) from error


def probe_container(path: Path) -> Outline:
    """Decodes one frame, unless the packets have no times."""
    try:
        index = _index_packets(path)
        index = index if index.ticks else _index_frames(path, index)
        return _outline(path, index)
    except av.FFmpegError as error:
        raise _damaged(path, error.strerror) from error


def _damaged(path: Path, sign: object) -> ValueError:
    return ValueError(f"{path} is cut off, damaged or not a video ({sign}); copy or encode it again")


def _open(path: Path) -> Any:
    # An absolute path cannot be taken for a URL, and a playlist inside the file may name local files only.
    return av.open(str(path.absolute()), options={"protocol_whitelist": "file"}, metadata_errors="ignore")


def _video_stream(container: Any, path: Path) -> Any:
    streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
    if not streams or streams[0].codec_context is None:
        raise ValueError(f"{path} has no video stream that can be decoded; pass a video file")
    streams[0].thread_type = "AUTO"
    return streams[0]


def _index_packets(path: Path) -> _Index:
    ticks, keyframes, packets, end = [], [], 0, 0.0
    with _open(path) as container:
        stream = _video_stream(container, path)
        for packet in container.demux():
            if packet.size and packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index or not packet.size:
                continue
            packets += 1
            if packet.is_corrupt:
                raise _damaged(path, f"packet {packets} is incomplete")
            if packet.pts is not None and packet.is_keyframe:
                keyframes.append(packet.pts)
            if not packet.is_discard:  # an edit list hides frames that only serve to decode later ones
                ticks.append(packet.pts)
        # A raw stream has no times, and its average rate is only FFmpeg's default.
        fps = float((None if None in ticks else stream.average_rate) or stream.guessed_rate or 25)
        _check_whole(path, container, stream, packets, end, fps)
        # AVI stores frames in decoding order and has no presentation times.
        usable = None not in ticks and len(set(ticks)) == len(ticks) and container.format.name != "avi"
        return _Index(sorted(ticks) if usable else [], sorted(keyframes), stream.time_base, fps)


def _check_whole(path: Path, container: Any, stream: Any, packets: int, end: float, fps: float) -> None:
    """A file that stops between two packets decodes without an error, so compare it with its header."""
    if not packets:
        raise _damaged(path, "it has no frames")
    stated = (container.duration or 0) / av.time_base
    if container.format.name == "avi":
        stated = float(stream.frames * stream.time_base)
    if stream.frames and packets >= stream.frames:
        return
    # Fewer packets than stated frames is also what an edit list gives, but then the duration agrees.
    slack = 1.5 / fps if stream.frames else max(_SLACK_SECONDS, 2 / fps)
    if end and end < stated - slack:
        raise _damaged(path, f"it ends after {end:.1f} of {stated:.1f} seconds")


def _index_frames(path: Path, packet_index: _Index) -> _Index:
    """The slow way, for raw streams and the like: decode everything once to learn what there is."""
    with _open(path) as container:
        ticks = [frame.pts for frame in container.decode(_video_stream(container, path))]
    if not ticks:
        raise _damaged(path, "no frame can be decoded")
    fps = packet_index.stated_fps
    if None in ticks or len(set(ticks)) < len(ticks):
        return _Index(list(range(len(ticks))), [], 1 / Fraction(fps), fps)
    return _Index(sorted(ticks), [], packet_index.tick, fps)


def _frames_by_seeking(container: Any, stream: Any, index: _Index, numbers: list[int]) -> Iterator[Any]:
    decoder, position = container.decode(stream), index.ticks[0]
    for number in numbers:
        tick = index.ticks[number]
        keyframe = index.keyframes[before - 1] if (before := bisect_right(index.keyframes, tick)) else position
        # A seek empties the decoder's pipeline, so it pays only when it skips several frames.
        if bisect_right(index.ticks, keyframe) - bisect_right(index.ticks, position) > 16:
            container.seek(keyframe, stream=stream)
            decoder = container.decode(stream)
        frame = next((frame for frame in decoder if frame.pts is None or frame.pts >= tick), None)
        if frame is None or frame.pts != tick:
            raise _UnreliableIndex
        position = tick
        yield frame


def _frames_in_order(container: Any, stream: Any, index: _Index, numbers: list[int]) -> Iterator[Any]:
    wanted = set(numbers)
    return (frame for number, frame in enumerate(container.decode(stream)) if number in wanted)


def _read(path: Path, index: _Index, choose: Choose, resize: Resize | None, pick: Any) -> Video:
    import torch

    if not index.ticks:
        raise _UnreliableIndex
    outline = _outline(path, index)
    chosen, size = choose(outline)
    numbers = sorted(set(chosen))
    frames = frame_buffer(len(chosen), *size, path)
    with _open(path) as container:
        decoded = pick(container, _video_stream(container, path), index, numbers)
        for number, frame in zip(numbers, decoded, strict=True):
            if frame.is_corrupt:
                raise _damaged(path, f"frame {number} has errors")
            transposed, flips = _orientation(frame)
            height, width = (frame.height, frame.width) if resize else size[::-1] if transposed else size
            rgb = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="BICUBIC", threads=1)
            pixels = rearrange(torch.from_numpy(rgb), "h w c -> c w h" if transposed else "h w c -> c h w").flip(flips)
            frames[[slot for slot, other in enumerate(chosen) if other == number]] = (
                resize(pixels[None], size) if resize else pixels
            )

    timestamps = [outline.times[number] for number in chosen]
    return Video(frames, timestamps, describe(frames, list(chosen), timestamps, outline.frames, outline.fps))


def _outline(path: Path, index: _Index) -> Outline:
    with _open(path) as container:
        if (frame := next(container.decode(_video_stream(container, path)), None)) is None:
            raise _damaged(path, "no frame can be decoded")
        times = [(tick - index.ticks[0]) * index.tick.numerator / index.tick.denominator for tick in index.ticks]
        return Outline(_upright_size(frame), times, index.stated_fps)


def _upright_size(frame: Any) -> tuple[int, int]:
    return (frame.width, frame.height) if _orientation(frame)[0] else (frame.height, frame.width)


def _orientation(frame: Any) -> tuple[bool, list[int]]:
    """From the display matrix: whether to swap the axes, and then which of [channel, y, x] to reverse."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, []
    x_from_x, y_from_x, _, x_from_y, y_from_y = np.frombuffer(bytes(matrix), dtype=np.int32)[:5].tolist()
    transposed = abs(y_from_x) > abs(x_from_x)
    signs = (y_from_x, x_from_y) if transposed else (y_from_y, x_from_x)
    return transposed, [axis for axis, sign in enumerate(signs, start=1) if sign < 0]

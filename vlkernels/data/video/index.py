"""Which frames a file holds and when they are shown: from its header, its packets, or by decoding it all."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from math import nan
from typing import cast

import av
import numpy as np

from vlkernels.data.video.cut_off import check_length, stated_seconds
from vlkernels.data.video.sources import File
from vlkernels.data.video.streams import (
    container_of,
    damaged,
    has_loose_clock,
    has_no_timestamps,
    open_stream,
    packets_of,
)

# A clock that moves further than this was reset. Both are FFmpeg's limits, in seconds.
_JUMP_BACK, _JUMP_AHEAD = 0.1, 10


@dataclass(frozen=True)
class Keyframe:
    place: int  # among the packets, which are in decoding order
    position: int | None  # in bytes
    size: int
    tick: int | None  # to seek to


@dataclass(frozen=True)
class Index:
    ticks: np.ndarray  # each frame's presentation time, ascending; a frame's number is its place here
    tick: Fraction  # in seconds
    last_ticks: float  # how long the last frame stays
    fps: float
    keyframes: list[Keyframe]  # none if the frames can only be counted from the start of the file
    numbers: np.ndarray | None = None  # each packet's frame, or -1; None if a packet's own time is among `ticks`
    counted: bool = False  # the packets' times do not say in which order the frames come out


def indexes(file: File) -> Iterator[Index]:
    """Yield a file's indexes, from the cheapest to the surest. Decoding shows whether one holds."""
    with open_stream(file) as stream:
        index = _from_header(file, stream)
    if index is not None:
        yield index
    index = _from_packets(file)
    yield index
    if not index.counted:
        yield _counted(index)
    yield _from_frames(file, index)


def _rate(stream: av.VideoStream) -> float:
    average = None if has_no_timestamps(stream.container) else stream.average_rate  # else only FFmpeg's default
    return float(average or stream.guessed_rate or 25)


def _from_header(file: File, stream: av.VideoStream) -> Index | None:
    """Index an MP4 by its list of packets, without reading them. PyAV gives only their decoding times."""
    if "mp4" not in stream.container.format.name or not len(entries := stream.index_entries):
        return None
    if (last := entries[len(entries) - 1]).pos + last.size > (size := container_of(stream).size or 0):
        raise damaged(file, f"it has {size:,} of at least {last.pos + last.size:,} bytes")
    if len(entries) != stream.frames or len(entries) < 2 or stream.start_time is None:
        return None
    ticks = np.array([entry.timestamp for entry in entries])
    flags = np.array([entry.flags for entry in entries])  # 1: a keyframe; 2: hidden by an edit list
    steps, delay = np.diff(ticks), stream.start_time - ticks[0]
    reordered = bool(stream.codec_context.has_b_frames)
    if flags[0] != 1 or flags.max() > 1 or steps.min() <= 0 or reordered != (delay > 0) or (delay and np.ptp(steps)):
        return None
    ticks += delay
    keyframes = [
        Keyframe(place, entries[place].pos, entries[place].size, int(ticks[place]))
        for place in np.flatnonzero(flags).tolist()
    ]
    rest = (stream.duration or 0) - (ticks[-1] - ticks[0])
    return Index(
        ticks, cast(Fraction, stream.time_base), float(rest if rest > 0 else steps[-1]), _rate(stream), keyframes
    )


def _from_packets(file: File) -> Index:
    shown_at, decoded_at, hidden, keyframes = array("d"), array("d"), [], []
    with open_stream(file) as stream:
        stated = stated_seconds(stream)
        for place, packet in enumerate(packets_of(stream)):
            pts, dts = packet.pts, packet.dts
            shown_at.append(nan if pts is None else pts)
            decoded_at.append(nan if dts is None else dts)
            if packet.is_keyframe:
                keyframes.append(Keyframe(place, packet.pos, packet.size, dts if pts is None else pts))
            if packet.is_discard:  # an edit list hides frames that only serve to decode later ones
                hidden.append(place)
        if not shown_at:
            raise damaged(file, "it has no frames")
        if packet.is_corrupt:  # an earlier one is also flagged where two transport streams were joined
            raise damaged(file, f"packet {len(shown_at)} is incomplete")
        fps, tick, loose = _rate(stream), cast(Fraction, stream.time_base), has_loose_clock(stream.container)
        reordered, kind = stream.codec_context.has_b_frames, stream.container.format.name
        raw = has_no_timestamps(stream.container)

    ticks = np.array(shown_at)
    if np.isnan(ticks).any() or raw or kind == "avi":  # AVI stores decoding times only
        ticks = np.full(len(ticks), nan) if raw else np.array(decoded_at)
        ticks = _filled(ticks, 1 / fps / tick)
    step = float(np.median(np.diff(np.sort(ticks)))) if len(ticks) > 1 else 0
    last_ticks = packet.duration if packet.duration and ticks[-1] == ticks.max() and not raw else step or 1 / fps / tick
    check_length(file, (ticks.max() + last_ticks) * float(tick), stated, fps)

    keyframes = keyframes or [Keyframe(0, None, 0, None)]
    ticks = _on_one_clock(ticks, np.array(decoded_at), keyframes, float(tick), loose)
    shown = np.arange(len(ticks)) >= keyframes[0].place  # a recording may start between two keyframes
    shown[hidden] = False
    if not shown.any():
        raise damaged(file, "it has no frames")
    order = np.flatnonzero(shown)[np.argsort(ticks[shown], kind="stable")]
    numbers = np.full(len(ticks), -1)
    numbers[order] = np.arange(len(order))
    index = Index(ticks[order], tick, last_ticks, fps, keyframes, numbers)
    return _counted(index) if reordered and (np.diff(order) > 0).all() else index


def _filled(ticks: np.ndarray, step: float) -> np.ndarray:
    """Give each packet without a time that of the one before it, plus `step`."""
    places, known = np.arange(len(ticks)), np.flatnonzero(~np.isnan(ticks))
    if not len(known):
        return places * step
    anchors = known[np.maximum(np.searchsorted(known, places, side="right") - 1, 0)]
    return ticks[anchors] + (places - anchors) * step


def _on_one_clock(
    ticks: np.ndarray, decoded_at: np.ndarray, keyframes: list[Keyframe], tick: float, loose: bool
) -> np.ndarray:
    """Make each part follow on from the last where the clock was reset, as between joined recordings."""
    if len(ticks) < 2:
        return ticks
    is_key = np.isin(np.arange(1, len(ticks)), [keyframe.place for keyframe in keyframes])
    jumps = is_key & (np.diff(ticks) * tick < -_JUMP_BACK)  # a keyframe is shown after all that was decoded before it
    if loose:
        moves = np.diff(np.where(np.isnan(decoded_at), ticks, decoded_at)) * tick
        jumps |= (moves < -_JUMP_BACK) | (moves > _JUMP_AHEAD + np.median(moves))
    parts = np.split(ticks.copy(), np.flatnonzero(jumps) + 1)
    steps = np.concatenate([np.diff(np.sort(part)) for part in parts])
    step = np.median(steps) if len(steps) else _JUMP_BACK / tick
    for before, part in pairwise(parts):
        part += before.max() + step - part.min()
    return np.concatenate(parts)


def _counted(index: Index) -> Index:
    assert index.numbers is not None
    shown = index.numbers >= 0
    return replace(index, numbers=np.where(shown, shown.cumsum() - 1, -1), counted=True)


def decode_all(stream: av.VideoStream, index: Index) -> Iterator[av.VideoFrame]:
    """Decode every frame from the first keyframe on, with the number that the index gives its packet as its `pts`."""
    assert index.numbers is not None
    for place, packet in enumerate(packets_of(stream)):
        if index.numbers[place] >= 0 or packet.is_discard:
            packet.pts = int(index.numbers[place])
            yield from stream.decode(packet)
    yield from stream.decode(None)


def _from_frames(file: File, index: Index) -> Index:
    """Index by decoding all, for packets with half a frame or none, or keyframes that cannot start a decode."""
    with open_stream(file) as stream:
        numbers = [frame.pts for frame in decode_all(stream, index)]
    if not numbers:
        raise damaged(file, "no frame can be decoded")
    if None in numbers or len(set(numbers)) < len(numbers):
        ticks = np.linspace(index.ticks[0], index.ticks[-1], len(numbers))
    else:
        ticks = np.sort(index.ticks[np.array(numbers)])
    return replace(index, ticks=ticks, keyframes=[])

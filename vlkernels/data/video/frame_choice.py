"""Which frames of a clip are taken, and at what size."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from numbers import Real

import numpy as np

from vlkernels.data.video.sources import MediaError
from vlkernels.data.video.video import SAME_TIME, TOKEN_SIDE, Outline


class EmptyWindowError(MediaError):
    """The clip has no frame between the times that were asked for."""


@dataclass(frozen=True)
class Sampling:
    """Which frames to take: evenly spread, between two times in seconds."""

    most: int
    rate: float | None = None  # frames a second; None takes `most`
    start: float | None = None
    end: float | None = None
    least: int = 1  # at a rate
    group: int = 1  # at a rate, the count is a multiple of this

    def __post_init__(self) -> None:
        if self.end is not None and self.end <= (self.start or 0):
            raise ValueError(f"the end, {self.end:g} s, must come after the start, {self.start or 0:g} s")

    def numbers(self, clip: Outline) -> list[int]:
        """Pick frames from the first one between `start` and `end` to the last, none of them twice."""
        start = max(self.start or 0, clip.times[0])
        end = clip.duration if self.end is None else min(self.end, clip.duration)
        first, stop = bisect_left(clip.times, start - SAME_TIME), bisect_right(clip.times, end + SAME_TIME)
        if first >= stop:
            raise EmptyWindowError(
                f"no frame lies between {start:g} s and {'the end' if self.end is None else f'{self.end:g} s'}: the "
                f"clip's frames run from {clip.times[0]:g} to {clip.seconds:g} s; give the start and end in seconds"
            )
        times, count = np.array(clip.times[first:stop]), self.most
        if self.rate is not None:
            if self.group > 1:  # count each frame's whole time, the last one's too
                start, end = clip.times[first], clip.times[stop] if stop < clip.frames else clip.duration
            least = math.ceil(self.least / self.group) * self.group
            count = min(count, len(times), max(least, math.floor((end - start + SAME_TIME) * self.rate)))
            count = count // self.group * self.group or count
        if self.rate is None or len(times) < 3 or np.ptp(np.diff(times)) < 2 * SAME_TIME:
            places = np.linspace(0, len(times) - 1, min(count, len(times)))
        else:  # at a variable frame rate, even in time is not even in number
            places = np.interp(np.linspace(times[0], times[-1], count), times, np.arange(len(times)))
        return (first + np.unique(places.round().astype(int))).tolist()


def positive(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def seconds(value: object, name: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise ValueError(f"{name} must be a number of seconds from the clip's first frame, got {value!r}")
    return float(value)


def fitted_size(height: int, width: int, max_pixels: int | None, side: int = TOKEN_SIDE) -> tuple[int, int]:
    """Return the size itself if it fits, and else the largest in tokens of `side` that keeps its shape."""
    if max_pixels is None or height * width <= max_pixels:
        return height, width
    shrink = math.sqrt(height * width / max_pixels)
    rows, columns = (max(1, math.floor(length / shrink / side)) for length in (height, width))
    tokens = max_pixels // side**2  # a very thin frame has been widened to one token, so its length gives way
    return min(rows, tokens) * side, min(columns, tokens) * side

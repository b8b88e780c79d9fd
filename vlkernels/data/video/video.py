"""A sampled video, and what is known of a clip before it is sampled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from torch import Tensor

TOKEN_SIDE = 32  # pixels along one side of a vision token: patches of 16, merged 2 x 2
SAME_TIME = 1e-3  # seconds; Matroska and FLV round their times to this


@dataclass(frozen=True, eq=False)
class Video:
    """What `load_video` returns.

    Attributes:
        frames: uint8 [frames, 3, height, width], upright.
        timestamps: each frame's own time, in seconds from the clip's first frame.
        metadata: the processor's `video_metadata`. At a variable frame rate its indices are fractions, so that index
            over `fps` is the true time. Its `duration` runs to the end of the last frame.
        max_pixels: `load_video`'s argument.
        is_shrunk: whether that made the frames smaller.
    """

    frames: Tensor
    timestamps: list[float]
    metadata: dict[str, Any]
    max_pixels: int | None = None
    is_shrunk: bool = False

    def processor_inputs(self) -> dict[str, Any]:
        """Return keywords for the stock processor, so that it keeps these frames, their times and `max_pixels`.

        They are `videos`, `video_metadata`, `do_sample_frames=False` and, if `max_pixels` was set, a `size`. They are
        meant for a tuned family's processor; `video_prompt` takes any.
        """
        frames, metadata = self.frames, deepcopy(self.metadata)  # the processor edits the metadata
        if len(frames) == 1:  # it repeats an odd last frame, but refuses a single one
            frames, metadata["frames_indices"] = frames.expand(2, -1, -1, -1), metadata["frames_indices"] * 2
        inputs = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": False}
        if self.max_pixels is not None:  # its own budget covers the whole clip, and would shrink long ones further
            budget = self.max_pixels * (len(frames) + len(frames) % 2)
            inputs["size"] = {"shortest_edge": min(4 * TOKEN_SIDE**2, budget), "longest_edge": budget}
        return inputs


@dataclass(frozen=True)
class Outline:
    """What is known of a clip before its frames are read."""

    size: tuple[int, int]  # height and width, upright
    times: list[float]  # each frame's, in seconds from the first
    fps: float  # the average rate
    duration: float  # to the end of the last frame

    @property
    def frames(self) -> int:
        return len(self.times)

    @property
    def seconds(self) -> float:
        """The time from the first frame to the last."""
        return self.times[-1]


Choose = Callable[[Outline], tuple[Sequence[int], tuple[int, int]]]
Resize = Callable[["Tensor", tuple[int, int]], "Tensor"]


def gather(
    clip: Outline,
    numbers: Sequence[int],
    size: tuple[int, int],
    decoded: Iterable[tuple[int, Tensor]],
    resize: Resize | None,
) -> Video:
    """Collect `decoded`, which gives each of `numbers` once with its [3, height, width] pixels, into a video."""
    slots = defaultdict(list)
    for slot, number in enumerate(numbers):
        slots[number].append(slot)
    if not slots or min(slots) < 0 or max(slots) >= clip.frames:
        raise ValueError(f"choose at least one frame, and only from 0 to {clip.frames - 1}")
    frames = _frame_buffer(len(numbers), *size)
    for number, pixels in decoded:
        pixels = resize(pixels[None], size)[0] if resize else pixels
        for slot in slots[number]:
            frames[slot] = pixels
    timestamps = [clip.times[number] for number in numbers]
    metadata = describe(frames, [int(number) for number in numbers], timestamps, clip.frames, clip.fps)
    if abs(clip.duration - metadata["duration"]) > 2 * SAME_TIME:
        metadata["duration"] = clip.duration
    return Video(frames, timestamps, metadata)


def _frame_buffer(count: int, height: int, width: int) -> Tensor:
    import torch

    size, memory = count * 3 * height * width, psutil.virtual_memory().total
    if size > memory:
        raise ValueError(
            f"{count:,} frames at {width}x{height} take {size / 2**30:,.0f} GiB, more than this machine's "
            f"{memory / 2**30:.0f}; lower frames or max_pixels"
        )
    return torch.empty((count, 3, height, width), dtype=torch.uint8, device="cpu")


def describe(frames: Tensor, numbers: list[int], timestamps: list[float], total: int, fps: float) -> dict[str, Any]:
    """Write a processor's metadata. It dates a frame as index over `fps`, so a varying rate gives fractions."""
    steady = all(abs(number / fps - time) < SAME_TIME for number, time in zip(numbers, timestamps, strict=True))
    return {
        "total_num_frames": total,
        "fps": fps,
        "duration": total / fps,
        "height": frames.shape[2],
        "width": frames.shape[3],
        "frames_indices": numbers if steady else [time * fps for time in timestamps],
    }

"""A sampled video, and the rules for which frames it takes and at what size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

if TYPE_CHECKING:
    from torch import Tensor

TOKEN_SIDE = 32  # pixels along one side of a vision token: patches of 16, merged 2 x 2


@dataclass(frozen=True, eq=False)
class Video:
    frames: Tensor  # uint8 [frames, 3, height, width], upright
    timestamps: list[float]  # seconds from the clip's first frame
    metadata: dict[str, Any]  # the processor's `video_metadata`
    max_pixels: int | None = None

    def processor_inputs(self) -> dict[str, Any]:
        """Keywords for the stock processor, so that it keeps these frames, their times and `max_pixels`."""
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

    @property
    def frames(self) -> int:
        return len(self.times)

    @property
    def seconds(self) -> float:
        """From the first frame to the last."""
        return self.times[-1]


Choose = Callable[[Outline], tuple[Sequence[int], tuple[int, int]]]
Resize = Callable[["Tensor", tuple[int, int]], "Tensor"]


def even_sample(total: int, wanted: int) -> list[int]:
    """Frame numbers from the first to the last, none of them twice."""
    return np.linspace(0, total - 1, min(wanted, total)).round().astype(int).tolist()


def fitted_size(height: int, width: int, max_pixels: int | None) -> tuple[int, int]:
    """The size itself if it fits. If not, the processor's rule: whole tokens, in the same proportions."""
    if max_pixels is None or height * width <= max_pixels:
        return height, width
    shrink = math.sqrt(height * width / max_pixels)
    rows, columns = (max(1, math.floor(side / shrink / TOKEN_SIDE)) for side in (height, width))
    tokens = max_pixels // TOKEN_SIDE**2  # a very thin frame has been widened to one token, so its length gives way
    return min(rows, tokens) * TOKEN_SIDE, min(columns, tokens) * TOKEN_SIDE


def frame_buffer(count: int, height: int, width: int, source: object) -> Tensor:
    import torch

    size, memory = count * 3 * height * width, psutil.virtual_memory().total
    if size > memory:
        raise ValueError(
            f"{count:,} frames of {source} at {width}x{height} take {size / 2**30:,.0f} GiB, more than this machine's "
            f"{memory / 2**30:.0f}; lower frames or max_pixels"
        )
    return torch.empty((count, 3, height, width), dtype=torch.uint8, device="cpu")


def describe(frames: Tensor, numbers: list[int], timestamps: list[float], total: int, fps: float) -> dict[str, Any]:
    """The processor dates a frame as its index over `fps`. Where the rate varies, indices are fractions to suit."""
    steady = all(abs(number / fps - time) < 1e-3 for number, time in zip(numbers, timestamps, strict=True))
    return {
        "total_num_frames": total,
        "fps": fps,
        "duration": total / fps,
        "height": frames.shape[2],
        "width": frames.shape[3],
        "frames_indices": numbers if steady else [time * fps for time in timestamps],
    }

"""`load_video`: a file or a folder of frames."""

import math
import os
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from vlkernels.limits import MAX_FRAMES, whole_number
from vlkernels.video.video import TOKEN_SIDE, Choose, Outline, Resize, Video, even_sample, fitted_size


def load_video(
    path: str | os.PathLike[str], frames: int = 180, max_pixels: int | None = None, *, fps: float = 2.0
) -> Video:
    """Sample frames evenly from the first to the last. Only the sampled frames are ever held, at their final size.

    Args:
        path: a video file, or a folder of images, which are taken in natural order (frame2 before frame10).
        frames: how many to take. A shorter clip gives all its frames, once each.
        max_pixels: the most pixels in one frame. Larger frames shrink to multiples of 32; None keeps the size.
        fps: the rate of a folder's images. A file has its own timestamps.

    Returns:
        `.frames`, uint8 [frames, 3, height, width]; `.timestamps` in seconds; `.metadata` for the processor; and
        `.processor_inputs()`, which holds all the keywords that the processor needs.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must name a video file or a folder of frames, got {type(path).__name__}")
    frames = whole_number(frames, "frames", least=1, most=MAX_FRAMES)
    if max_pixels is not None:
        max_pixels = whole_number(max_pixels, "max_pixels", least=TOKEN_SIDE**2)
    if not isinstance(fps, Real) or not 0 < fps < math.inf:
        raise ValueError(f"fps must be a positive number, got {fps!r}")

    def choose(clip: Outline) -> tuple[list[int], tuple[int, int]]:
        return even_sample(clip.frames, frames), fitted_size(*clip.size, max_pixels)

    return replace(read_clip(path, choose, fps=float(fps)), max_pixels=max_pixels)


def read_clip(source: Any, choose: Choose, *, fps: float = 2.0, resize: Resize | None = None) -> Video:
    """The frames that the caller picks, contiguous, with little memory beyond them. Threads may call it at once.

    Args:
        source: anything that `load_video` reads.
        choose: from the clip's `.frames`, `.fps`, `.size` and `.times`, gives the frame numbers, in any order and with
            repeats, and the (height, width) to make them. It is called again if decoding corrects those facts.
        fps: the rate of frames that have no times of their own.
        resize: takes one whole frame, uint8 [1, 3, h, w], and that size, in place of the decoder's bicubic scaling.
    """
    source = _existing(source)
    if source.is_dir():
        from vlkernels.video.folder import read_folder

        return read_folder(source, choose, resize, fps)
    from vlkernels.video.container import read_container

    return read_container(source, choose, resize)


def probe_video(path: str, fps: float) -> Outline:
    """`fps` is the rate of a folder's images."""
    source = _existing(path)
    if source.is_dir():
        from vlkernels.video.folder import probe_folder

        return probe_folder(source, fps)
    from vlkernels.video.container import probe_container

    return probe_container(source)


def _existing(path: str | os.PathLike[str]) -> Path:
    source = Path(path).expanduser()
    if not (source.is_dir() or source.is_file()):
        raise MissingVideoError(f"there is no video file or folder of frames at {path}; check the path")
    return source


class MissingVideoError(FileNotFoundError, ValueError):
    """Caught as either, since it is both a missing file and bad input."""

"""`load_video`, and the reading of any source that it is built on."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlkernels.limits import MAX_FRAMES, whole_number
from vlkernels.video.sampling import Sampling, fitted_size, positive, seconds
from vlkernels.video.sources import File, file_of, is_file
from vlkernels.video.sources import MissingVideoError as MissingVideoError
from vlkernels.video.video import TOKEN_SIDE, Choose, Outline, Resize, Video

IMAGES_FPS = 2.0


def load_video(
    source: Any = None,
    frames: int = 180,
    max_pixels: int | None = None,
    sample_fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
    *,
    fps: float | None = None,
    path: Any = None,
) -> Video:
    """Sample frames evenly from the first to the last. Only the sampled frames are ever held, at their final size.

    Args:
        source: a video file as a path, a file:// URL, bytes or a file object; a folder of images, which are taken in
            numeric order (frame2 before frame10); or a list or uint8 array of frames.
        frames: how many to take. A shorter clip gives all its frames, once each.
        max_pixels: the most pixels in one frame. Larger frames shrink to multiples of 32; None keeps the size.
        sample_fps: take this many frames for each second, and at most `frames`.
        start, end: sample only between these times, in seconds. The timestamps stay those of the whole clip.
        fps: the rate of frames that have no times of their own, 2 by default. A file has its own.
        path: another name for `source`.

    Returns:
        `.frames`, uint8 [frames, 3, height, width]; `.timestamps` in seconds; `.metadata` for the processor; and
        `.processor_inputs()`, which holds all the keywords that the processor needs.
    """
    if source is not None and path is not None:
        raise TypeError("source and path are two names for one argument; pass only one")
    sampling = Sampling(
        whole_number(frames, "frames", least=1, most=MAX_FRAMES),
        None if sample_fps is None else positive(sample_fps, "sample_fps"),
        seconds(start, "start"),
        seconds(end, "end"),
    )
    if max_pixels is not None:
        max_pixels = whole_number(max_pixels, "max_pixels", least=TOKEN_SIDE**2)
    rate = IMAGES_FPS if fps is None else positive(fps, "fps")
    found = find_clip(path if source is None else source)
    if fps is not None and isinstance(found, File):
        warnings.warn(
            f"vlkernels: fps is the rate of frames that have no times, and {found.name} has its own; "
            f"to take {rate:g} frames a second, pass sample_fps={rate:g}",
            stacklevel=2,
        )
    video = read_clip(found, lambda clip: (sampling.numbers(clip), fitted_size(*clip.size, max_pixels)), fps=rate)
    return replace(video, max_pixels=max_pixels)


def read_clip(source: Any, choose: Choose, *, fps: float = IMAGES_FPS, resize: Resize | None = None) -> Video:
    """The frames that the caller picks, contiguous, with little memory beyond them. Threads may call it at once.

    Args:
        source: anything that `load_video` reads.
        choose: from the clip's `.frames`, `.fps`, `.size` and `.times`, gives the frame numbers, in any order and with
            repeats, and the (height, width) to make them. It is called again if decoding corrects those facts.
        fps: the rate of frames that have no times of their own.
        resize: takes one whole frame, uint8 [1, 3, h, w], and that size, in place of the decoder's bicubic scaling.
    """
    if isinstance(found := find_clip(source), File):
        from vlkernels.video.container import read_container

        return read_container(found, choose, resize)
    from vlkernels.video.images import read_images

    return read_images(found, choose, resize, fps)


def probe_video(source: Any, fps: float) -> Outline:
    """`fps` is the rate of frames that have no times of their own."""
    if isinstance(found := find_clip(source), File):
        from vlkernels.video.container import probe_container

        return probe_container(found)
    from vlkernels.video.images import probe_images

    return probe_images(found, fps)


def find_clip(source: Any) -> File | Sequence[Any]:
    """A video file, or the images of a clip that has no times. Either is a source again."""
    if isinstance(source, File):
        return source
    if is_file(source):
        file = file_of(source, "video file or folder of frames" if isinstance(source, str | Path) else "video")
        if not (isinstance(file.content, Path) and file.content.is_dir()):
            return file
        from vlkernels.video.folder import frame_files

        return frame_files(file.content)
    if hasattr(source, "shape"):
        if len(source.shape) != 4:
            raise ValueError(
                f"an array of frames must be [frames, height, width, 3] or [frames, 3, height, width], "
                f"got {tuple(source.shape)}"
            )
    elif isinstance(source, Sequence | Iterator):
        source = list(source)
    else:
        raise TypeError(
            "a video must be a path, a file:// URL, bytes, a file object, a folder, or a list or array of frames, "
            f"got {type(source).__name__}"
        )
    if not len(source):
        raise ValueError("the video has no frames; pass at least one")
    return source

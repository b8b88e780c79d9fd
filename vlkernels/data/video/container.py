"""A video file, through PyAV: an index of its frames, and then the chosen ones as upright RGB."""

import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from einops import rearrange

from vlkernels.data.video.frame_decoding import FrameDecoder, WrongIndex
from vlkernels.data.video.index import Index, indexes
from vlkernels.data.video.sources import File
from vlkernels.data.video.streams import damaged
from vlkernels.data.video.video import Choose, Outline, Resize, Video, gather

if TYPE_CHECKING:
    from torch import Tensor

Result = TypeVar("Result")

# By H.273 code. None keeps a matrix that FFmpeg's scaler has; any other is read as the nearest of those.
_MATRICES = dict.fromkeys((1, 2, 4, 5, 6, 7, 9)) | {10: Colorspace.BT2020, 14: Colorspace.BT2020}


def read_container(file: File, choose: Choose, resize: Resize | None) -> Video:
    return _without_threads_left(file, partial(_read, choose=choose, resize=resize))


def probe_container(file: File) -> Outline:
    return _without_threads_left(file, lambda _, index, decoder: _outline(index, *decoder.first_frame()))


def _without_threads_left(file: File, work: Callable[[File, Index, FrameDecoder], Result]) -> Result:
    """Free the decoder on an error too: only that ends its threads, and a fork while they live may hang."""
    try:
        return _with_first_good_index(file, work)
    except BaseException as error:
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        if isinstance(error, av.FFmpegError) and not isinstance(error, PermissionError | MemoryError):
            raise damaged(file, error.strerror) from error
        raise


def _with_first_good_index(file: File, work: Callable[[File, Index, FrameDecoder], Result]) -> Result:
    for index in indexes(file):
        try:
            with FrameDecoder(file, index) as decoder:
                return work(file, index, decoder)
        except (WrongIndex, av.InvalidDataError):
            continue
    raise damaged(file, "its frames cannot be decoded")


def _outline(index: Index, first: int, frame: av.VideoFrame) -> Outline:
    size = (frame.width, frame.height) if _orientation(frame)[0] else (frame.height, frame.width)
    times = (index.ticks[first:] - index.ticks[first]) * index.tick.numerator / index.tick.denominator
    return Outline(size, times.tolist(), index.fps, float(times[-1] + index.last_ticks * index.tick))


def _read(file: File, index: Index, decoder: FrameDecoder, choose: Choose, resize: Resize | None) -> Video:
    import torch

    first, opening = decoder.first_frame()
    clip, (transposed, flips) = _outline(index, first, opening), _orientation(opening)
    numbers, size = choose(clip)
    height, width = (clip.size if resize else size)[:: -1 if transposed else 1]

    def upright() -> Iterator[tuple[int, "Tensor"]]:
        scale = partial(VideoReformatter().reformat, width=width, height=height, interpolation="BICUBIC", threads=1)
        for number, frame in decoder.frames(sorted({first + int(number) for number in numbers})):
            if frame.is_corrupt:
                raise WrongIndex if index.keyframes else damaged(file, f"frame {number} has errors")
            matrix = _MATRICES.get(frame.colorspace, Colorspace.DEFAULT)
            rgb = torch.from_numpy(scale(frame, format="rgb24", src_colorspace=matrix).to_ndarray())
            pixels = rearrange(rgb, "h w c -> c w h" if transposed else "h w c -> c h w")
            yield number - first, pixels.flip(flips) if flips else pixels

    return gather(clip, numbers, size, upright(), resize)


def _orientation(frame: av.VideoFrame) -> tuple[bool, list[int]]:
    """Read the display matrix: whether to swap the axes, and then which of [channel, y, x] to reverse."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, []
    x_from_x, y_from_x, _, x_from_y, y_from_y = np.frombuffer(bytes(matrix), dtype=np.int32)[:5].tolist()
    transposed = abs(y_from_x) > abs(x_from_x)
    signs = (y_from_x, x_from_y) if transposed else (y_from_y, x_from_x)
    return transposed, [axis for axis, sign in enumerate(signs, start=1) if sign < 0]

"""From uint8 frames to the processor's patch rows, in one pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.limits import MAX_FRAMES
from vlkernels.layout.transfers import to_device
from vlkernels.native import libraries
from vlkernels.ops import checks
from vlkernels.ops.choice import served
from vlkernels.ops.dtypes import dtype_name
from vlkernels.ops.pack_frames import naive
from vlkernels.ops.pack_frames.naive import MERGE, PAIR, PATCH, ROW_WIDTH, grid_of

__all__ = ["MERGE", "PAIR", "PATCH", "ROW_WIDTH", "check_frames", "grid_of", "pack_frames"]


def pack_frames(
    frames: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    *,
    mean: float | Sequence[float] = 0.5,
    std: float | Sequence[float] = 0.5,
) -> Tensor:
    """Rescale, normalise and cut into patches, with the same values as Qwen3-VL's video processor.

    It is one pass, in a C++ or CUDA kernel if the install could build one, and otherwise in PyTorch. `vlkernels doctor`
    says which.

    Args:
        frames: uint8 [frames, 3, height, width], on any device. Both sides are multiples of 32. An odd last frame
            is repeated.
        dtype: bfloat16, float16 or float32.
        mean, std: the processor's `image_mean` and `image_std`, for all channels or for each.

    Returns:
        [frame pairs * height / 16 * width / 16, 1536], on the frames' device.
    """
    check_frames(frames)
    if dtype not in libraries.DTYPES:
        raise TypeError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
    means, stds = ([float(v)] * 3 if isinstance(v, int | float) else [float(c) for c in v] for v in (mean, std))
    if (
        len(means) != 3
        or len(stds) != 3
        or not all(abs(m) < 1e6 and 1e-6 < s < 1e6 for m, s in zip(means, stds, strict=True))
    ):
        raise ValueError(
            f"mean and std must each be one or three finite numbers, and std positive; got {mean} and {std}"
        )
    return _pack(frames, dtype, means, stds)


def check_frames(frames: Any) -> None:
    if not isinstance(frames, Tensor) or frames.dtype != torch.uint8:
        raise TypeError(
            f"frames must be a uint8 tensor such as load_video gives, got {getattr(frames, 'dtype', type(frames))}"
        )
    if frames.ndim != 4 or frames.shape[1] != 3:
        raise ValueError(
            f"frames must be [frames, 3, height, width], got {tuple(frames.shape)}; put the channels second"
        )
    if frames.shape[2] % (PATCH * MERGE) or frames.shape[3] % (PATCH * MERGE):
        raise ValueError(
            f"frames are {frames.shape[3]}x{frames.shape[2]}, but both sides must be multiples of {PATCH * MERGE}; "
            "resize them, as vlkernels.video_prompt does"
        )
    if frames.shape[0] > MAX_FRAMES:
        raise ValueError(f"{frames.shape[0]:,} frames are over the limit of {MAX_FRAMES:,}; sample fewer")


@torch.library.custom_op("vlkernels::pack_frames", mutates_args=())
def _pack(frames: Tensor, dtype: torch.dtype, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    def measure() -> float:
        small = to_device(np.random.default_rng(0).integers(256, size=(3, 3, 64, 96), dtype=np.uint8), frames.device)
        same = torch.equal(_native(small, dtype, mean, std), naive.pack_frames(small, dtype, mean, std))
        return 1.0 if same else torch.inf

    is_built = frames.numel() and libraries.library_for(frames.device.type)
    is_sound = is_built and checks.passes("pack_frames", f"forward, {dtype_name(dtype)}", frames, measure)
    served["pack_frames"].add("native" if is_sound else "torch")
    return (_native if is_sound else naive.pack_frames)(frames, dtype, mean, std)


def _native(frames: Tensor, dtype: torch.dtype, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    rows = naive.empty_rows(frames, dtype)
    libraries.pack_frames_into(rows, frames, naive.on_pixel_scale(mean).tolist(), naive.on_pixel_scale(std).tolist())
    return rows


@_pack.register_fake
def _rows_shape(frames: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return naive.empty_rows(frames, dtype)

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
from vlkernels.ops.pack_frames.naive import MERGE, PAIR, PATCH, PATCH_SIZES, grid_of, row_width

__all__ = ["MERGE", "PAIR", "PATCH", "check_frames", "grid_of", "pack_frames", "row_width"]


def pack_frames(
    frames: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    *,
    mean: float | Sequence[float] = 0.5,
    std: float | Sequence[float] = 0.5,
    patch_size: int = PATCH,
) -> Tensor:
    """Rescale, normalise and cut into patches, with the same values as a tuned family's video processor.

    It is one pass, in a C++ or CUDA kernel if the install could build one, and otherwise in PyTorch. `vlkernels doctor`
    says which.

    Args:
        frames: uint8 [frames, 3, height, width], on any device. Both sides are multiples of two patches. An odd
            last frame is repeated.
        dtype: bfloat16, float16 or float32.
        mean, std: the processor's `image_mean` and `image_std`, for all channels or for each.
        patch_size: the processor's: 16 for Qwen3-VL and Qwen3.5, and 14 for Qwen2.5-VL.

    Returns:
        [patches, 6 * patch_size**2], on the frames' device. A patch covers two frames.
    """
    if type(patch_size) is not int or patch_size not in PATCH_SIZES:
        raise ValueError(f"patch_size must be {' or '.join(map(str, PATCH_SIZES))}, got {patch_size!r}")
    check_frames(frames, patch_size)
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
    return _pack(frames, dtype, means, stds, patch_size)


def check_frames(frames: Any, patch: int = PATCH) -> None:
    if not isinstance(frames, Tensor) or frames.dtype != torch.uint8:
        raise TypeError(
            f"frames must be a uint8 tensor such as load_video gives, got {getattr(frames, 'dtype', type(frames))}"
        )
    if frames.ndim != 4 or frames.shape[1] != 3:
        raise ValueError(
            f"frames must be [frames, 3, height, width], got {tuple(frames.shape)}; put the channels second"
        )
    if frames.shape[2] % (patch * MERGE) or frames.shape[3] % (patch * MERGE):
        raise ValueError(
            f"frames are {frames.shape[3]}x{frames.shape[2]}, but both sides must be multiples of {patch * MERGE}; "
            "resize them, as vlkernels.video_prompt does"
        )
    if frames.shape[0] > MAX_FRAMES:
        raise ValueError(f"{frames.shape[0]:,} frames are over the limit of {MAX_FRAMES:,}; sample fewer")


@torch.library.custom_op("vlkernels::pack_frames", mutates_args=())
def _pack(frames: Tensor, dtype: torch.dtype, mean: Sequence[float], std: Sequence[float], patch: int) -> Tensor:
    def measure() -> float:
        shape = 3, 3, 4 * patch, 6 * patch
        small = to_device(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8), frames.device)
        same = torch.equal(_native(small, dtype, mean, std, patch), naive.pack_frames(small, dtype, mean, std, patch))
        return 1.0 if same else torch.inf

    is_built = frames.numel() and libraries.library_for(frames.device.type)
    variant = f"forward, {dtype_name(dtype)}" + ("" if patch == PATCH else f", patches of {patch}")
    is_sound = is_built and checks.passes("pack_frames", variant, frames, measure)
    served["pack_frames"].add("native" if is_sound else "torch")
    return (_native if is_sound else naive.pack_frames)(frames, dtype, mean, std, patch)


def _native(frames: Tensor, dtype: torch.dtype, mean: Sequence[float], std: Sequence[float], patch: int) -> Tensor:
    rows = naive.empty_rows(frames, dtype, patch)
    shift, scale = (naive.on_pixel_scale(values).tolist() for values in (mean, std))
    libraries.pack_frames_into(rows, frames, shift, scale, patch)
    return rows


@_pack.register_fake
def _rows_shape(frames: Tensor, dtype: torch.dtype, mean: object, std: object, patch: int) -> Tensor:
    return naive.empty_rows(frames, dtype, patch)

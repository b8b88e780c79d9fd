"""Patch rows in plain PyTorch."""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

PATCH, MERGE, PAIR = 16, 2, 2
PATCH_SIZES = (14, PATCH)


def row_width(patch: int = PATCH) -> int:
    return 3 * PAIR * patch**2


def grid_of(frames: Tensor, patch: int = PATCH) -> tuple[int, int, int]:
    return (frames.shape[0] + PAIR - 1) // PAIR, frames.shape[2] // patch, frames.shape[3] // patch


def pack_frames(
    frames: Tensor, dtype: torch.dtype, mean: Sequence[float], std: Sequence[float], patch: int = PATCH
) -> Tensor:
    """Plain PyTorch, a frame pair at a time, so that the whole clip is never in fp32."""
    rows = empty_rows(frames, dtype, patch)
    shift, scale = (on_pixel_scale(values).to(frames.device)[:, None, None] for values in (mean, std))
    for pair, place in zip(frames.split(PAIR), rows.tensor_split(max(1, grid_of(frames)[0])), strict=True):
        if len(pair):
            values = ((pair - shift) / scale).to(dtype).expand(PAIR, -1, -1, -1)
            place.copy_(
                rearrange(values, "t c (h i y) (w j x) -> (h w i j) (c t y x)", i=MERGE, j=MERGE, y=patch, x=patch)
            )
    return rows


def on_pixel_scale(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu") * 255  # rounded twice, as in the processor


def empty_rows(frames: Tensor, dtype: torch.dtype, patch: int) -> Tensor:
    pairs, rows, columns = grid_of(frames, patch)
    return frames.new_empty((pairs * rows * columns, row_width(patch)), dtype=dtype)

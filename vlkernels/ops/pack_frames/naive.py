"""Patch rows in plain PyTorch."""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

PATCH, MERGE, PAIR = 16, 2, 2
ROW_WIDTH = 3 * PAIR * PATCH**2


def grid_of(frames: Tensor) -> tuple[int, int, int]:
    return (frames.shape[0] + PAIR - 1) // PAIR, frames.shape[2] // PATCH, frames.shape[3] // PATCH


def pack_frames(frames: Tensor, dtype: torch.dtype, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Plain PyTorch, a frame pair at a time, so that the whole clip is never in fp32."""
    rows = empty_rows(frames, dtype)
    shift, scale = (on_pixel_scale(values).to(frames.device)[:, None, None] for values in (mean, std))
    for pair, place in zip(frames.split(PAIR), rows.tensor_split(max(1, grid_of(frames)[0])), strict=True):
        if len(pair):
            values = ((pair - shift) / scale).to(dtype).expand(PAIR, -1, -1, -1)
            place.copy_(
                rearrange(values, "t c (h i y) (w j x) -> (h w i j) (c t y x)", i=MERGE, j=MERGE, y=PATCH, x=PATCH)
            )
    return rows


def on_pixel_scale(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu") * 255  # rounded twice, as in the processor


def empty_rows(frames: Tensor, dtype: torch.dtype) -> Tensor:
    pairs, rows, columns = grid_of(frames)
    return frames.new_empty((pairs * rows * columns, ROW_WIDTH), dtype=dtype)

"""Gathering rows, and summing their gradients back, in plain PyTorch."""

import torch
from torch import Tensor

from vlkernels.ops.dtypes import sum_dtype


def place_rows(source: Tensor, index: Tensor, base: Tensor | None, base_index: Tensor | None) -> Tensor:
    out = _gather(source, index)
    if base is not None:
        out += base if base_index is None else _gather(base, base_index)
    return out


def sum_back(dout: Tensor, user_offsets: Tensor, users: Tensor) -> Tensor:
    source_rows = torch.repeat_interleave(user_offsets.diff(), output_size=len(users))
    total = dout.new_zeros((len(user_offsets) - 1, dout.shape[1]), dtype=sum_dtype(dout.dtype))
    return total.index_add_(0, source_rows, dout[users].to(total.dtype)).to(dout.dtype)


def _gather(source: Tensor, index: Tensor) -> Tensor:
    if len(source) == 0:
        return source.new_zeros((len(index), source.shape[1]))
    return source.index_select(0, index.clamp(min=0)).masked_fill_((index < 0)[:, None], 0)

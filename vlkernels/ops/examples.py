"""Small random inputs that reach the same compiled variant of a kernel as a real call's."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.transfers import to_device
from vlkernels.ops.dtypes import dtype_name

_WIDEST_STRIDE = 2**18  # rows further apart would make a large example, and get a contiguous one


def random_like(tensor: Tensor, rows: int, generator: np.random.Generator) -> Tensor:
    """So many rows, with the tensor's dtype, device, other sizes and strides."""
    shape, strides = (rows, *tensor.shape[1:]), _kept_strides(tensor)
    size = rows * (strides[0] if strides else tensor.shape[1:].numel())
    values = to_device(generator.standard_normal(size, dtype=np.float32), tensor.device).to(tensor.dtype)
    return values.as_strided(shape, strides) if strides else values.view(shape)


def layout_of(tensor: Tensor | None) -> str:
    """What `random_like` keeps of a tensor, as in "bfloat16 [16, 72] by (3456, 72, 1)"."""
    if tensor is None:
        return "none"
    if not tensor.is_floating_point():
        return dtype_name(tensor.dtype)
    return _layout(tensor.dtype, tensor.shape[1:], _kept_strides(tensor))


@cache
def _layout(dtype: torch.dtype, row: torch.Size, strides: tuple[int, ...] | None) -> str:
    return f"{dtype_name(dtype)} {list(row)}" + (f" by {strides}" if strides else "")


def _kept_strides(tensor: Tensor) -> tuple[int, ...] | None:
    """None for a contiguous tensor, and for strides that grow with the number of rows."""
    if tensor.is_contiguous():
        return None
    row = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape[1:], tensor.stride()[1:], strict=True))
    return tensor.stride() if tensor.stride(-1) == 1 and row <= tensor.stride(0) <= _WIDEST_STRIDE else None

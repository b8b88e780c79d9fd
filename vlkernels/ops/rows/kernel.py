"""Putting rows where a pack wants them, and summing gradients back."""

import triton
import triton.language as tl
from torch import Tensor

from vlkernels.ops.launching import device_function, launch, runtime_range

_ROWS, _COLUMNS = 8, 256


@device_function
def _read_rows(source: tl.tensor, index: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Zeros where the index is negative."""
    wanted = (index >= 0)[:, None] & (columns < WIDTH)[None, :]
    return tl.load(source + index[:, None] * WIDTH + columns[None, :], mask=wanted, other=0.0).to(tl.float32)


@device_function
def _write_rows(
    out: tl.tensor, values: tl.tensor, rows: tl.tensor, inside: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> None:
    wanted = inside[:, None] & (columns < WIDTH)[None, :]
    tl.store(out + rows[:, None] * WIDTH + columns[None, :], values.to(out.dtype.element_ty), mask=wanted)


@triton.jit(do_not_specialize=["count"])
def place_rows_fwd_kernel(
    out: tl.tensor,
    source: tl.tensor,
    index: tl.tensor,
    base: tl.tensor,
    base_index: tl.tensor,
    count: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = rows < count
    values = _read_rows(source, tl.load(index + rows, mask=inside, other=-1), columns, WIDTH)
    if base is not None:
        base_rows = tl.where(inside, rows, -1)
        if base_index is not None:
            base_rows = tl.load(base_index + rows, mask=inside, other=-1)
        values += _read_rows(base, base_rows, columns, WIDTH)
    _write_rows(out, values, rows, inside, columns, WIDTH)


@triton.jit(do_not_specialize=["count"])
def place_rows_bwd_kernel(
    dsource: tl.tensor,
    dout: tl.tensor,
    user_offsets: tl.tensor,
    users: tl.tensor,
    count: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each source row sums, in order and in fp32, the rows that were copied from it. No atomics."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = rows < count
    first = tl.load(user_offsets + rows, mask=inside, other=0)
    uses = tl.load(user_offsets + rows + 1, mask=inside, other=0) - first
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for use in runtime_range(tl.max(uses, 0)):
        total += _read_rows(dout, tl.load(users + first + use, mask=use < uses, other=-1), columns, WIDTH)
    _write_rows(dsource, total, rows, inside, columns, WIDTH)


def place_rows_forward(source: Tensor, index: Tensor, base: Tensor | None, base_index: Tensor | None) -> Tensor:
    out = source.new_empty((len(index), source.shape[1]))
    _launch(place_rows_fwd_kernel, out, source, index, base, base_index)
    return out


def place_rows_backward(dout: Tensor, user_offsets: Tensor, users: Tensor) -> Tensor:
    dsource = dout.new_empty((len(user_offsets) - 1, dout.shape[1]))
    _launch(place_rows_bwd_kernel, dsource, dout, user_offsets, users)
    return dsource


def _launch(kernel: triton.JITFunction, out: Tensor, *inputs: Tensor | None) -> None:
    count, width = out.shape
    grid = triton.cdiv(count, _ROWS), triton.cdiv(width, _COLUMNS)
    dense = (None if tensor is None else tensor.contiguous() for tensor in inputs)
    launch(kernel, grid, out, *dense, count, WIDTH=width, ROWS=_ROWS, COLUMNS=_COLUMNS)

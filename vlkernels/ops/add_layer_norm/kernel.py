"""A residual add and the LayerNorm after it, in one pass over the rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlkernels.ops.launching import device_function, launch, runtime_range

_BACKWARD_ROWS = 16  # per program; each leaves one row of partial weight gradients, so no atomics are needed


@device_function
def _load(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@device_function
def _store(row: tl.tensor, values: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> None:
    tl.store(row + columns, values.to(row.dtype.element_ty), mask=columns < WIDTH)


@device_function
def _standardise(values: tl.tensor, columns: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    centred = tl.where(columns < WIDTH, values - tl.sum(values, 0) / WIDTH, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 0) / WIDTH + eps)
    return centred * inverse_deviation, inverse_deviation


@triton.jit
def add_layer_norm_fwd_kernel(
    total_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    # Normalise the rounded sum: that is what backward will read.
    total = (_load(x + row, columns, WIDTH) + _load(residual + row, columns, WIDTH)).to(total_ptr.dtype.element_ty)
    _store(total_ptr + row, total, columns, WIDTH)
    unit, _ = _standardise(total.to(tl.float32), columns, eps, WIDTH)
    _store(normed_ptr + row, unit * _load(weight, columns, WIDTH) + _load(bias, columns, WIDTH), columns, WIDTH)


@triton.jit(do_not_specialize=["rows"])
def add_layer_norm_bwd_kernel(
    dx: tl.tensor,
    partials: tl.tensor,
    dtotal: tl.tensor,
    dnormed: tl.tensor,
    total: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.float32,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weight = _load(weight_ptr, columns, WIDTH)
    dweight, dbias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for step in runtime_range(tl.minimum(rows - program * ROWS, ROWS)):
        row = (program * ROWS + step) * WIDTH
        unit, inverse_deviation = _standardise(_load(total + row, columns, WIDTH), columns, eps, WIDTH)
        dout = _load(dnormed + row, columns, WIDTH)
        dweight += dout * unit
        dbias += dout
        dunit = dout * weight
        dsum = (dunit - (tl.sum(dunit, 0) + unit * tl.sum(dunit * unit, 0)) / WIDTH) * inverse_deviation
        _store(dx + row, dsum + _load(dtotal + row, columns, WIDTH), columns, WIDTH)
    _store(partials + program * 2 * WIDTH, dweight, columns, WIDTH)
    _store(partials + (program * 2 + 1) * WIDTH, dbias, columns, WIDTH)


def forward(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total, normed = x.new_empty(x.shape), x.new_empty(x.shape)
    inputs = map(Tensor.contiguous, (x, residual, weight, bias))
    launch(add_layer_norm_fwd_kernel, (len(x),), total, normed, *inputs, eps, **_sizes(x))
    return total, normed


def backward(dtotal: Tensor, dnormed: Tensor, total: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The gradient of either summand, and those of the weight and the bias as [2, width] in fp32."""
    programs = triton.cdiv(len(total), _BACKWARD_ROWS)
    dx, partials = total.new_empty(total.shape), total.new_empty((programs, 2, total.shape[1]), dtype=torch.float32)
    arguments = (dx, partials, *map(Tensor.contiguous, (dtotal, dnormed, total, weight)), eps, len(total))
    launch(add_layer_norm_bwd_kernel, (programs,), *arguments, ROWS=_BACKWARD_ROWS, **_sizes(total))
    return dx, partials.sum(0)


def _sizes(rows: Tensor) -> dict[str, int]:
    block = triton.next_power_of_2(rows.shape[1])
    return {"WIDTH": rows.shape[1], "BLOCK": block, "num_warps": min(max(block // 256, 1), 8)}

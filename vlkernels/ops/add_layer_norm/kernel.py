"""A residual add and the norm after it, in one pass over the rows. Without a bias it is an RMSNorm."""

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
def _standardise(
    values: tl.tensor, columns: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, CENTRED: tl.constexpr
) -> tl.tuple:
    centred = values
    if CENTRED:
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
    total = _load(x + row, columns, WIDTH)
    if residual is not None:  # normalise the rounded sum: that is what backward will read
        total = (total + _load(residual + row, columns, WIDTH)).to(total_ptr.dtype.element_ty).to(tl.float32)
        _store(total_ptr + row, total, columns, WIDTH)
    unit, _ = _standardise(total, columns, eps, WIDTH, bias is not None)
    normed = unit * _load(weight, columns, WIDTH)
    if bias is not None:
        normed += _load(bias, columns, WIDTH)
    _store(normed_ptr + row, normed, columns, WIDTH)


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
    CENTRED: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weight = _load(weight_ptr, columns, WIDTH)
    dweight, dbias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for step in runtime_range(tl.minimum(rows - program * ROWS, ROWS)):
        row = (program * ROWS + step) * WIDTH
        unit, inverse_deviation = _standardise(_load(total + row, columns, WIDTH), columns, eps, WIDTH, CENTRED)
        dout = _load(dnormed + row, columns, WIDTH)
        dweight += dout * unit
        dunit = dout * weight
        common = unit * tl.sum(dunit * unit, 0)
        if CENTRED:
            dbias += dout
            common += tl.sum(dunit, 0)
        dsum = (dunit - common / WIDTH) * inverse_deviation
        if dtotal is not None:
            dsum += _load(dtotal + row, columns, WIDTH)
        _store(dx + row, dsum, columns, WIDTH)
    if CENTRED:
        _store(partials + program * 2 * WIDTH, dweight, columns, WIDTH)
        _store(partials + (program * 2 + 1) * WIDTH, dbias, columns, WIDTH)
    else:
        _store(partials + program * WIDTH, dweight, columns, WIDTH)


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total, normed = x if residual is None else x.new_empty(x.shape), x.new_empty(x.shape)
    launch(add_layer_norm_fwd_kernel, (len(x),), total, normed, *_dense(x, residual, weight, bias), eps, **_sizes(x))
    return total, normed


def backward(
    dtotal: Tensor | None, dnormed: Tensor, total: Tensor, weight: Tensor, eps: float, centred: bool = True
) -> tuple[Tensor, Tensor]:
    """The gradient of either summand, and those of the weight and any bias as [1 or 2, width] in fp32."""
    programs = triton.cdiv(len(total), _BACKWARD_ROWS)
    partials = total.new_empty((programs, 1 + centred, total.shape[1]), dtype=torch.float32)
    dx = total.new_empty(total.shape)
    arguments = (dx, partials, *_dense(dtotal, dnormed, total, weight), eps, len(total))
    launch(add_layer_norm_bwd_kernel, (programs,), *arguments, ROWS=_BACKWARD_ROWS, CENTRED=centred, **_sizes(total))
    return dx, partials.sum(0)


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _sizes(rows: Tensor) -> dict[str, int]:
    block = triton.next_power_of_2(rows.shape[1])
    return {"WIDTH": rows.shape[1], "BLOCK": block, "num_warps": min(max(block // 256, 1), 8)}

"""Rotary embedding on rows of heads, with an optional RMSNorm of each head before it. No fp32 copy is stored.

The tables carry the layout, whether the tower's 2-D one or the decoder's interleaved M-RoPE. Their halves are equal.
A head is two halves that turn, and then REST channels that do not.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlkernels.ops.launching import device_function, launch


@device_function
def _place(
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Each row's token; and for COLUMNS of its head, each one's offset in the token, its column, and if it exists."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    return row // HEADS, row % HEADS * DIM + column, column, (row < tokens * HEADS) & (column < COLUMNS)


@device_function
def _halves(pointers: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    first, second = tl.load(pointers, mask=inside, other=0.0), tl.load(pointers + HALF, mask=inside, other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@device_function
def _store_halves(
    pointers: tl.tensor, first: tl.tensor, second: tl.tensor, inside: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(pointers, first.to(pointers.dtype.element_ty), mask=inside)
    tl.store(pointers + HALF, second.to(pointers.dtype.element_ty), mask=inside)


@device_function
def _angles(cos: tl.tensor, sin: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tuple:
    cosine, sine = tl.load(cos + index, mask=inside, other=0.0), tl.load(sin + index, mask=inside, other=0.0)
    return cosine.to(tl.float32), sine.to(tl.float32)


@device_function
def _rest(pointers: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.load(pointers + 2 * HALF, mask=inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def rotary_fwd_kernel(
    out: tl.tensor,
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: tl.float32,
    tokens: tl.int64,
    X_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    REST: tl.constexpr,
    REST_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    DIM: tl.constexpr = 2 * HALF + REST
    token, offset, column, inside = _place(tokens, HEADS, DIM, HALF, BLOCK, ROWS)
    a, b = _halves(x + token * X_STRIDE + offset, inside, HALF)
    if weight is not None:
        squares = tl.sum(a * a + b * b, 1)
        if REST:
            _, rest_offset, rest_column, in_rest = _place(tokens, HEADS, DIM, REST, REST_BLOCK, ROWS)
            rest = _rest(x + token * X_STRIDE + rest_offset, in_rest, HALF)
            squares += tl.sum(rest * rest, 1)
        inverse_rms = tl.rsqrt(squares / DIM + eps)[:, None]
        weight_a, weight_b = _halves(weight + column, column < HALF, HALF)
        a, b = a * inverse_rms * weight_a, b * inverse_rms * weight_b
        if REST:
            rest = rest * inverse_rms * _rest(weight + rest_column, rest_column < REST, HALF)
            tl.store(out + token * (HEADS * DIM) + rest_offset + 2 * HALF, rest.to(out.dtype.element_ty), mask=in_rest)
    c, s = _angles(cos, sin, token * (2 * HALF) + column, inside)
    _store_halves(out + token * (HEADS * DIM) + offset, a * c - b * s, b * c + a * s, inside, HALF)


@triton.jit(do_not_specialize=["tokens"])
def rotary_bwd_kernel(
    dx: tl.tensor,
    partials: tl.tensor,
    dout: tl.tensor,
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: tl.float32,
    tokens: tl.int64,
    DX_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    REST: tl.constexpr,
    REST_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    DIM: tl.constexpr = 2 * HALF + REST
    token, offset, column, inside = _place(tokens, HEADS, DIM, HALF, BLOCK, ROWS)
    element = token * (HEADS * DIM) + offset
    dfirst, dsecond = _halves(dout + element, inside, HALF)
    c, s = _angles(cos, sin, token * (2 * HALF) + column, inside)
    da, db = dfirst * c + dsecond * s, dsecond * c - dfirst * s
    if weight is not None:
        a, b = _halves(x + element, inside, HALF)
        squares = tl.sum(a * a + b * b, 1)
        if REST:
            _, rest_offset, rest_column, in_rest = _place(tokens, HEADS, DIM, REST, REST_BLOCK, ROWS)
            rest = _rest(x + token * (HEADS * DIM) + rest_offset, in_rest, HALF)
            squares += tl.sum(rest * rest, 1)
        inverse_rms = tl.rsqrt(squares / DIM + eps)[:, None]
        a, b = a * inverse_rms, b * inverse_rms
        partial = partials + tl.program_id(0).to(tl.int64) * DIM
        _store_halves(partial + column, tl.sum(da * a, 0)[None, :], tl.sum(db * b, 0)[None, :], column < HALF, HALF)
        weight_a, weight_b = _halves(weight + column, column < HALF, HALF)
        da, db = da * weight_a, db * weight_b
        along = tl.sum(da * a + db * b, 1)[:, None] / DIM
        if REST:
            rest, drest = rest * inverse_rms, _rest(dout + token * (HEADS * DIM) + rest_offset, in_rest, HALF)
            tl.store(partial + rest_column + 2 * HALF, tl.sum(drest * rest, 0)[None, :], mask=rest_column < REST)
            drest *= _rest(weight + rest_column, rest_column < REST, HALF)
            along += tl.sum(drest * rest, 1)[:, None] / DIM
            drest = (drest - rest * along) * inverse_rms
            tl.store(dx + token * DX_STRIDE + rest_offset + 2 * HALF, drest.to(dx.dtype.element_ty), mask=in_rest)
        da, db = (da - a * along) * inverse_rms, (db - b * along) * inverse_rms
    _store_halves(dx + token * DX_STRIDE + offset, da, db, inside, HALF)


def forward(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None, eps: float = 0.0) -> Tensor:
    """`x` is [tokens, heads, dim] with each token's heads side by side; its tokens may lie further apart."""
    out = x.new_empty(x.shape)
    arguments = (out, x, cos.contiguous(), sin.contiguous(), weight, eps, len(x))
    launch(rotary_fwd_kernel, _grid(x), *arguments, X_STRIDE=x.stride(0), **_sizes(x, cos, weight))
    return out


def backward(
    dx: Tensor,
    dout: Tensor,
    cos: Tensor,
    sin: Tensor,
    x: Tensor | None = None,
    weight: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    """Writes `dx`, laid out as `forward`'s input may be. Returns the weight's gradient in fp32, empty without one."""
    partials = dx.new_empty((*_grid(dx), 0 if weight is None else dx.shape[2]), dtype=torch.float32)
    arguments = (dx, partials, dout.contiguous(), x, cos.contiguous(), sin.contiguous(), weight, eps, len(dx))
    launch(rotary_bwd_kernel, _grid(dx), *arguments, DX_STRIDE=dx.stride(0), **_sizes(dx, cos, weight))
    return partials.sum(0)


def _rows(x: Tensor) -> int:
    """(token, head) pairs per program."""
    return 32 if x.shape[2] <= 128 else 16


def _grid(x: Tensor) -> tuple[int]:
    return (triton.cdiv(x.shape[0] * x.shape[1], _rows(x)),)


def _sizes(x: Tensor, cos: Tensor, weight: Tensor | None) -> dict[str, int]:
    half, rest = cos.shape[1] // 2, x.shape[2] - cos.shape[1]
    assert weight is not None or not rest, "only a normalised head may turn in part"
    blocks = {"BLOCK": triton.next_power_of_2(half), "REST_BLOCK": triton.next_power_of_2(max(rest, 1))}
    return {"HEADS": x.shape[1], "HALF": half, "REST": rest, "ROWS": _rows(x), **blocks}

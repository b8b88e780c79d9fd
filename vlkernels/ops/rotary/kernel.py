"""Rotary embedding on rows of heads, with an optional RMSNorm of each head before it. No fp32 copy is stored.

The tables carry the layout, whether the tower's 2-D one or the decoder's interleaved M-RoPE. Their halves are equal.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlkernels.ops.launching import device_function, launch

_ROWS = 32  # (token, head) pairs per program


@device_function
def _place(
    tokens: tl.tensor, HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """Each row's token, each element's offset in that token, its column, and whether it exists."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    return row // HEADS, row % HEADS * (2 * HALF) + column, column, (row < tokens * HEADS) & (column < HALF)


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
def _inverse_rms(a: tl.tensor, b: tl.tensor, eps: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + eps)[:, None]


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
    ROWS: tl.constexpr,
) -> None:
    token, offset, column, inside = _place(tokens, HEADS, HALF, BLOCK, ROWS)
    a, b = _halves(x + token * X_STRIDE + offset, inside, HALF)
    if weight is not None:
        weight_a, weight_b = _halves(weight + column, column < HALF, HALF)
        inverse_rms = _inverse_rms(a, b, eps, HALF)
        a, b = a * inverse_rms * weight_a, b * inverse_rms * weight_b
    c, s = _angles(cos, sin, token * (2 * HALF) + column, inside)
    _store_halves(out + token * (HEADS * 2 * HALF) + offset, a * c - b * s, b * c + a * s, inside, HALF)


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
    ROWS: tl.constexpr,
) -> None:
    token, offset, column, inside = _place(tokens, HEADS, HALF, BLOCK, ROWS)
    element = token * (HEADS * 2 * HALF) + offset
    dfirst, dsecond = _halves(dout + element, inside, HALF)
    c, s = _angles(cos, sin, token * (2 * HALF) + column, inside)
    da, db = dfirst * c + dsecond * s, dsecond * c - dfirst * s
    if weight is not None:
        a, b = _halves(x + element, inside, HALF)
        inverse_rms = _inverse_rms(a, b, eps, HALF)
        a, b = a * inverse_rms, b * inverse_rms
        partial = partials + tl.program_id(0).to(tl.int64) * (2 * HALF) + column
        _store_halves(partial, tl.sum(da * a, 0)[None, :], tl.sum(db * b, 0)[None, :], column < HALF, HALF)
        weight_a, weight_b = _halves(weight + column, column < HALF, HALF)
        da, db = da * weight_a, db * weight_b
        along = tl.sum(da * a + db * b, 1)[:, None] / (2 * HALF)
        da, db = (da - a * along) * inverse_rms, (db - b * along) * inverse_rms
    _store_halves(dx + token * DX_STRIDE + offset, da, db, inside, HALF)


def forward(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None, eps: float = 0.0) -> Tensor:
    """`x` is [tokens, heads, dim] with each token's heads side by side; its tokens may lie further apart."""
    out = x.new_empty(x.shape)
    arguments = (out, x, cos.contiguous(), sin.contiguous(), weight, eps, len(x))
    launch(rotary_fwd_kernel, _grid(x), *arguments, X_STRIDE=x.stride(0), **_sizes(x))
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
    launch(rotary_bwd_kernel, _grid(dx), *arguments, DX_STRIDE=dx.stride(0), **_sizes(dx))
    return partials.sum(0)


def _grid(x: Tensor) -> tuple[int]:
    return (triton.cdiv(x.shape[0] * x.shape[1], _ROWS),)


def _sizes(x: Tensor) -> dict[str, int]:
    half = x.shape[2] // 2
    return {"HEADS": x.shape[1], "HALF": half, "BLOCK": triton.next_power_of_2(half), "ROWS": _ROWS}

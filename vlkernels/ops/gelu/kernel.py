"""GELU in its tanh form, written with a sigmoid: (1 + tanh(u)) / 2 = sigmoid(2u)."""

import triton
import triton.language as tl
from torch import Tensor

from vlkernels.ops.launching import launch

_BLOCK = 2048
_LINEAR = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi)
_CUBIC = tl.constexpr(0.044715 * 1.5957691216057308)


@triton.jit(do_not_specialize=["rows"])
def gelu_kernel(
    out: tl.tensor, x_ptr: tl.tensor, dout: tl.tensor, rows: tl.int64, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The forward, or given `dout` the backward."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < rows * WIDTH
    x = tl.load(x_ptr + index, mask=inside, other=0.0).to(tl.float32)
    gate = 1.0 / (1.0 + tl.exp(-x * (_CUBIC * x * x + _LINEAR)))
    if dout is None:
        result = x * gate
    else:
        slope = gate + x * gate * (1.0 - gate) * (3.0 * _CUBIC * x * x + _LINEAR)
        result = slope * tl.load(dout + index, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + index, result.to(out.dtype.element_ty), mask=inside)


def gelu(x: Tensor, dout: Tensor | None) -> Tensor:
    out, dout = x.new_empty(x.shape), None if dout is None else dout.contiguous()
    launch(gelu_kernel, (triton.cdiv(x.numel(), _BLOCK),), out, x.contiguous(), dout, *x.shape, BLOCK=_BLOCK)
    return out

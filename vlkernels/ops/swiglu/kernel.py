"""SwiGLU in one pass for each direction."""

import triton
import triton.language as tl
from torch import Tensor

from vlkernels.ops.launching import launch

_BLOCK = 2048


@triton.jit(do_not_specialize=["rows"])
def swiglu_kernel(
    first: tl.tensor,
    second: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The product in `first`, or given `dout` the gate's gradient there and the other in `second`."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < rows * WIDTH
    gate = tl.load(gate_ptr + index, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + index, mask=inside, other=0.0).to(tl.float32)
    sigmoid = 1.0 / (1.0 + tl.exp(-gate))
    if dout_ptr is None:
        result = gate * sigmoid * up
    else:
        scaled = sigmoid * tl.load(dout_ptr + index, mask=inside, other=0.0).to(tl.float32)
        tl.store(second + index, (scaled * gate).to(second.dtype.element_ty), mask=inside)
        result = scaled * up * (1.0 + gate * (1.0 - sigmoid))
    tl.store(first + index, result.to(first.dtype.element_ty), mask=inside)


def forward(gate: Tensor, up: Tensor) -> Tensor:
    out = gate.new_empty(gate.shape)
    _launch(out, None, gate, up, None)
    return out


def backward(gate: Tensor, up: Tensor, dout: Tensor) -> tuple[Tensor, Tensor]:
    dgate, dup = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _launch(dgate, dup, gate, up, dout.contiguous())
    return dgate, dup


def _launch(first: Tensor, second: Tensor | None, gate: Tensor, up: Tensor, dout: Tensor | None) -> None:
    arguments = first, second, gate.contiguous(), up.contiguous(), dout, *gate.shape
    launch(swiglu_kernel, (triton.cdiv(gate.numel(), _BLOCK),), *arguments, BLOCK=_BLOCK)

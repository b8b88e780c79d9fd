"""SwiGLU: silu(gate) * up. It is computed in fp32 and rounded once."""

from typing import Any

from torch import Tensor

from vlkernels.ops.choice import checked, uses_kernel
from vlkernels.ops.derivatives import first_order, registered_op
from vlkernels.ops.swiglu import naive


def swiglu(gate: Tensor, up: Tensor, backend: str) -> Tensor:
    """Both are [tokens, width]."""
    fused = gate.dtype == up.dtype and uses_kernel("swiglu", backend, gate)
    return (_forward if fused else naive.forward)(gate, up)


@registered_op("swiglu")
@checked("swiglu", "forward", naive.forward)
def _forward(gate: Tensor, up: Tensor) -> Tensor:
    from vlkernels.ops.swiglu import kernel

    return kernel.forward(gate, up)


@registered_op("swiglu_backward")
@checked("swiglu", "backward", naive.backward)
def _backward(gate: Tensor, up: Tensor, dout: Tensor) -> tuple[Tensor, Tensor]:
    from vlkernels.ops.swiglu import kernel

    return kernel.backward(gate, up, dout)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


@first_order
def _differentiate(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor]:
    return _backward(*ctx.saved_tensors, dout)


_forward.register_fake(lambda gate, up: gate.new_empty(gate.shape))
_backward.register_fake(lambda gate, up, dout: (gate.new_empty(gate.shape), up.new_empty(up.shape)))
_forward.register_autograd(_differentiate, setup_context=_save)

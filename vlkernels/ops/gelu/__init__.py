"""GELU in its tanh form."""

from typing import Any

from torch import Tensor

from vlkernels.ops.choice import checked, uses_kernel
from vlkernels.ops.derivatives import first_order, registered_op
from vlkernels.ops.gelu import naive


def gelu(x: Tensor, backend: str) -> Tensor:
    """`x` is [tokens, width]."""
    return (_gelu if uses_kernel("gelu", backend, x) else naive.gelu)(x, None)


def _kernel(x: Tensor, dout: Tensor | None) -> Tensor:
    from vlkernels.ops.gelu import kernel

    return kernel.gelu(x, dout)


_forward, _backward = (checked("gelu", direction, naive.gelu)(_kernel) for direction in ("forward", "backward"))


@registered_op("gelu")
def _gelu(x: Tensor, dout: Tensor | None) -> Tensor:
    return (_forward if dout is None else _backward)(x, dout)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])


@first_order
def _differentiate(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
    return _gelu(*ctx.saved_tensors, dout), None


_gelu.register_fake(lambda x, dout: x.new_empty(x.shape))
_gelu.register_autograd(_differentiate, setup_context=_save)

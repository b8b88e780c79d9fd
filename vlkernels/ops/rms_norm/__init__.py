"""RMSNorm, alone or with the residual add before it. It is computed in fp32 and rounded once."""

from typing import Any

import torch
from torch import Tensor

from vlkernels.ops.choice import checked, uses_kernel
from vlkernels.ops.derivatives import first_order, registered_op
from vlkernels.ops.rms_norm import naive


def rms_norm(x: Tensor, weight: Tensor, eps: float, backend: str) -> Tensor:
    """`x` is [tokens, width]."""
    return (_norm if uses_kernel("rms_norm", backend, x) else naive.norm)(x, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, backend: str) -> tuple[Tensor, Tensor]:
    """The sum of two [tokens, width] tensors in the first's dtype, and its RMSNorm."""
    return (_add_norm if uses_kernel("rms_norm", backend, x) else naive.add_norm)(x, residual, weight, eps)


@registered_op("rms_norm")
@checked("rms_norm", "forward", naive.norm)
def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    from vlkernels.ops.add_layer_norm import kernel

    return kernel.forward(x, None, weight, None, eps)[1]


@registered_op("add_rms_norm")
@checked("rms_norm", "forward", naive.add_norm)
def _add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    from vlkernels.ops.add_layer_norm import kernel

    return kernel.forward(x, residual, weight, None, eps)


@registered_op("rms_norm_backward")
@checked("rms_norm", "backward", naive.backward)
def _backward(
    dtotal: Tensor | None, dnormed: Tensor, total: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    from vlkernels.ops.add_layer_norm import kernel

    return kernel.backward(dtotal, dnormed, total, weight, eps, centred=False)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[0] if isinstance(output, Tensor) else output[0], inputs[-2])
    ctx.eps = inputs[-1]


@first_order
def _differentiate(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
    """There are as many summands as outputs."""
    total, weight = ctx.saved_tensors
    dx, dweight = _backward(douts[0] if len(douts) > 1 else None, douts[-1], total, weight, ctx.eps)
    return *[dx] * len(douts), dweight[0].to(weight.dtype), None


_norm.register_fake(lambda x, *_: x.new_empty(x.shape))
_add_norm.register_fake(lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)))
_backward.register_fake(
    lambda _, __, x, *___: (x.new_empty(x.shape), x.new_empty((1, x.shape[1]), dtype=torch.float32))
)
_norm.register_autograd(_differentiate, setup_context=_save)
_add_norm.register_autograd(_differentiate, setup_context=_save)

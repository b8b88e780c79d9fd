"""A residual add with the LayerNorm after it."""

from typing import Any

import torch
from torch import Tensor

from vlkernels.ops.add_layer_norm import naive
from vlkernels.ops.choice import checked, uses_kernel
from vlkernels.ops.derivatives import first_order, registered_op
from vlkernels.ops.dtypes import sum_dtype


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float, backend: str
) -> tuple[Tensor, Tensor]:
    """The sum of two [tokens, width] tensors, and its LayerNorm."""
    if x.dtype == residual.dtype and uses_kernel("add_layer_norm", backend, x):
        return _forward(x, residual, weight, bias, eps)
    total = x + residual
    return total, layer_norm(total, weight, bias, eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """PyTorch's. Its CPU kernel sums the weights' gradients in x's dtype, so in 16 bits they worsen with the tokens."""
    if not (x.is_cpu and torch.is_grad_enabled() and (weight.requires_grad or bias.requires_grad)):
        return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps)
    wide = sum_dtype(x.dtype)
    return torch.nn.functional.layer_norm(x.to(wide), weight.shape, weight.to(wide), bias.to(wide), eps).to(x.dtype)


@registered_op("add_layer_norm")
@checked("add_layer_norm", "forward", naive.forward)
def _forward(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    from vlkernels.ops.add_layer_norm import kernel

    return kernel.forward(x, residual, weight, bias, eps)


@registered_op("add_layer_norm_backward")
@checked("add_layer_norm", "backward", naive.backward)
def _backward(dtotal: Tensor, dnormed: Tensor, total: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    from vlkernels.ops.add_layer_norm import kernel

    return kernel.backward(dtotal, dnormed, total, weight, eps)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[0], inputs[2])
    ctx.eps = inputs[4]


@first_order
def _differentiate(ctx: Any, dtotal: Tensor, dnormed: Tensor) -> tuple[Tensor | None, ...]:
    total, weight = ctx.saved_tensors
    dx, dparameters = _backward(dtotal, dnormed, total, weight, ctx.eps)
    return dx, dx, *dparameters.to(weight.dtype).unbind(), None


_forward.register_fake(lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)))
_backward.register_fake(lambda x, *_: (x.new_empty(x.shape), x.new_empty((2, x.shape[1]), dtype=torch.float32)))
_forward.register_autograd(_differentiate, setup_context=_save)

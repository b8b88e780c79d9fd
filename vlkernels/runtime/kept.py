"""What a pass over prompts keeps for the completions that run later, and the way back for their gradients.

The kept tensors are cut off from the prompts' graph. Each wave of completions adds its gradient for them to fp32 sums,
and the prompts' one backward pass takes those sums up where the tensors were made.
"""

from typing import Any

import torch
from torch import Tensor

from vlkernels.ops.attention.backend import zero_gradient
from vlkernels.ops.derivatives import first_order
from vlkernels.ops.dtypes import sum_dtype


class Kept:
    """One layer's keys and values, its recurrent state, or the logits that follow the prompts."""

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = [tensor.detach().contiguous() for tensor in tensors]
        self._dtypes = [tensor.dtype for tensor in tensors]
        self._sums: list[Tensor] | None = None

    def gradient_sums(self) -> list[Tensor]:
        """Return the tensors that a wave's backward pass adds to. They take no memory until then."""
        if self._sums is None:
            self._sums = [zero_gradient(tensor) for tensor in self.tensors]
        return self._sums

    def borrow(self) -> tuple[Tensor, ...]:
        """Return fp32 copies, whose gradients go to the sums."""
        return _Borrow.apply(graph_anchor(self.tensors[0]), self)

    def attach(self, output: Tensor, *originals: Tensor) -> Tensor:
        """Return a layer's `output`, whose backward pass now also gives the sums to the tensors that were kept.

        A checkpoint's second run calls this again with the recomputed `originals`.
        """
        return _Attach.apply(output, self, *originals)

    def take_gradients(self) -> list[Tensor | None]:
        """Hand over the sums in the dtypes of the kept tensors, or None for each if no wave has added to them."""
        sums, self._sums = self._sums, None
        if sums is None:
            return [None] * len(self._dtypes)
        return [total.to(dtype) for total, dtype in zip(sums, self._dtypes, strict=True)]

    def clear(self) -> None:
        self.tensors, self._sums = [], None


def graph_anchor(like: Tensor) -> Tensor:
    """Make an input that puts a function in the graph, even if nothing that a wave itself computes is trained."""
    return torch.empty(0, device=like.device, requires_grad=True)


class _Borrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, kept: Kept) -> tuple[Tensor, ...]:
        ctx.kept = kept
        return tuple(tensor.to(sum_dtype(tensor.dtype), copy=True) for tensor in kept.tensors)

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        for total, gradient in zip(ctx.kept.gradient_sums(), gradients, strict=True):
            total += gradient
        return None, None


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, kept: Kept, *originals: Tensor) -> Tensor:
        ctx.kept = kept
        return output.view_as(output)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, *ctx.kept.take_gradients()

"""Linear layers with LoRA on one input, with no wide tensor but their outputs and no pass to scale or to add.

    low = scale * x @ A.T        for all the adapters in one product
    y = low @ B.T;  y += x @ W.T        the second product accumulates in fp32, and is rounded once

These are PyTorch's own matrix products, so FLOP counters and tracers know them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlkernels.ops import step_lora
from vlkernels.ops.derivatives import first_order
from vlkernels.ops.step_lora import StackedAdapters

# Inside `constant_adapters`: the back end, and the copies made so far with the weights that they are of.
_Copies = dict[tuple[object, ...], tuple[StackedAdapters, Sequence["Projection"]]]
_constant: ContextVar[tuple[str, _Copies] | None] = ContextVar("vlkernels_constant_adapters", default=None)


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None  # A: [rank, in]
    up: Tensor | None = None  # B: [out, rank]
    scale: float = 1.0


def project(x: Tensor, projections: Sequence[Projection], dtype: torch.dtype, unread: bool = False) -> list[Tensor]:
    """[tokens, in] -> [tokens, out] for each, computed in `dtype`.

    `unread` is for a second run whose outputs only stand for their gradients: they are zeros, and cost nothing.
    """
    if not torch.is_grad_enabled() and not unread and (outputs := _project_step(x, projections, dtype)):
        return outputs
    tensors = [tensor for projection in projections for tensor in projection[:4]]
    scales = [projection.scale for projection in projections]
    if not torch.is_grad_enabled():
        return _forward(x.to(dtype), _cast(tensors, scales, dtype), unread)[0]
    return list(_Project.apply(x.to(dtype), scales, unread, *tensors))


@contextmanager
def constant_adapters(backend: str) -> Iterator[None]:
    """The caller promises that no adapter changes inside, so that decoding steps may use copies that are made once."""
    token = _constant.set((backend, {}))
    try:
        yield
    finally:
        _constant.reset(token)


def _project_step(x: Tensor, projections: Sequence[Projection], dtype: torch.dtype) -> list[Tensor] | None:
    """Return None unless this is a few tokens on constant adapters."""
    if (constant := _constant.get()) is None or len(x) > step_lora.MAX_TOKENS:
        return None
    adapters = [
        (down, up, scale)
        for _, bias, down, up, scale in projections
        if bias is None and down is not None and up is not None and len(down) <= step_lora.MAX_RANK
    ]
    if not len(adapters) == len(projections) <= step_lora.MAX_PROJECTIONS:
        return None
    (backend, copies), x = constant, x.to(dtype)
    key = dtype, *((id(down), id(up), scale) for down, up, scale in adapters)  # layers may share one of the two
    if key not in copies:
        copies[key] = StackedAdapters.of(adapters, dtype), projections  # which keeps those ids in use
    updates = step_lora.step_updates(x, copies[key][0], backend)
    return [_add_product(update, x, one.weight.to(dtype).T) for update, one in zip(updates, projections, strict=True)]


def _cast(tensors: Sequence[Tensor | None], scales: Sequence[float], dtype: torch.dtype) -> list[Projection]:
    cast: list[Any] = [None if tensor is None else tensor.to(dtype) for tensor in tensors]
    return [Projection._make([*cast[4 * index : 4 * index + 4], scale]) for index, scale in enumerate(scales)]


def _downs(projections: Sequence[Projection]) -> Tensor | None:
    downs = [projection.down for projection in projections if projection.down is not None]
    return None if not downs else downs[0] if len(downs) == 1 else torch.cat(downs)


def _split(lows: Tensor, projections: Sequence[Projection], dim: int = 1) -> Sequence[Tensor]:
    return lows.split([0 if projection.down is None else len(projection.down) for projection in projections], dim)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return left @ right if total is None else torch.addmm(total, left, right, out=total)  # `addmm_` is not counted


def _forward(x: Tensor, projections: Sequence[Projection], unread: bool) -> tuple[list[Tensor], Tensor]:
    """The outputs, and the adapters' scaled inner activations side by side."""
    downs = _downs(projections)
    lows, outputs = x[:, :0] if downs is None else x @ downs.T, []
    for (weight, bias, _, up, scale), low in zip(projections, _split(lows, projections), strict=True):
        if up is not None and scale != 1:
            low *= scale
        if unread:
            outputs.append(x.new_zeros(()).expand(len(x), len(weight)))
        elif up is None:
            outputs.append(torch.nn.functional.linear(x, weight, bias))
        else:
            outputs.append(_add_product(low @ up.T if bias is None else torch.addmm(bias, low, up.T), x, weight.T))
    return outputs, lows


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: list[float], unread: bool, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        outputs, lows = _forward(x, _cast(tensors, scales, x.dtype), unread)
        needs = ctx.needs_input_grad[3:]
        needs_x, needs_lows = any(needs[0::4]) or any(needs[2::4]), any(needs[3::4])
        ctx.save_for_backward(x if needs_x else None, lows if needs_lows else None, *tensors)
        ctx.scales = scales
        if not ctx.needs_input_grad[0]:  # or a frozen projection would make backward visit what it feeds
            ctx.mark_non_differentiable(*(y for index, y in enumerate(outputs) if not any(needs[4 * index :][:4])))
        return tuple(outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast("cuda" if douts[0].is_cuda else "cpu", enabled=False):
            x, lows, *tensors = ctx.saved_tensors
            projections, needs = _cast(tensors, ctx.scales, douts[0].dtype), ctx.needs_input_grad[3:]
            grads: list[Tensor | None] = [None] * len(tensors)
            dx, dlows = None, []
            for index, ((weight, _, _, up, scale), dout) in enumerate(zip(projections, douts, strict=True)):
                if ctx.needs_input_grad[0]:
                    dx = _add_product(dx, dout, weight)
                if up is not None:
                    dlows.append(dout @ up if scale == 1 else (dout @ up).mul_(scale))
                grads[4 * index] = dout.T @ x if needs[4 * index] else None
                grads[4 * index + 1] = dout.sum(0) if needs[4 * index + 1] else None
                grads[4 * index + 3] = dout.T @ _split(lows, projections)[index] if needs[4 * index + 3] else None
            if (downs := _downs(projections)) is not None:
                dlow = torch.cat(dlows, dim=1)
                dx = _add_product(dx, dlow, downs) if ctx.needs_input_grad[0] else None
                if any(needs[2::4]):
                    parts = _split(dlow.T @ x, projections, dim=0)
                    grads[2::4] = [part if needed else None for part, needed in zip(parts, needs[2::4], strict=True)]
            return dx, None, None, *grads

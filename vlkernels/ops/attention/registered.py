"""Attention as `torch.library` ops, with fake kernels and FLOP counts. `spans` is a span table on the CPU."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils.flop_counter import register_flop_formula

from vlkernels.layout.spans import visible_pairs
from vlkernels.layout.transfers import to_numpy
from vlkernels.ops.attention.choice import attention_backend
from vlkernels.ops.attention.costs import PRODUCTS
from vlkernels.ops.derivatives import first_order, registered_op
from vlkernels.ops.dtypes import sum_dtype


@registered_op("attention_forward")
def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, backend: str
) -> tuple[Tensor, Tensor]:
    table = spans.numpy().tobytes()
    return attention_backend(backend, "forward", (q, k, v), table, False).forward(q, k, v, table, scale)


@registered_op("attention_backward")
def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, backend: str, dout: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    table = spans.numpy().tobytes()
    chosen = attention_backend(backend, "backward", (q, k, v), table, False)
    return chosen.backward(dout, q, k, v, out, lse, table, scale)


@registered_op("attention_forward_into", mutates=("out", "lse"))
def attention_forward_into(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, backend: str, out: Tensor, lse: Tensor
) -> None:
    """Extend the fp32 softmax in `out` and `lse` by these keys."""
    table = spans.numpy().tobytes()
    attention_backend(backend, "forward", (q, k, v), table, True).forward(q, k, v, table, scale, (out, lse))


@registered_op("attention_backward_into", mutates=("dq", "dk", "dv"))
def attention_backward_into(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    scale: float,
    backend: str,
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> None:
    """Add these keys' share to the fp32 gradients. `out` and `lse` are those of the finished softmax."""
    table = spans.numpy().tobytes()
    chosen = attention_backend(backend, "backward", (q, k, v), table, True)
    chosen.backward(dout, q, k, v, out, lse, table, scale, (dq, dk, dv))


@attention_forward.register_fake
def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=sum_dtype(q.dtype))


@attention_backward.register_fake
def _backward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.settings = inputs[3:]  # the table is not saved as a tensor, since it may have been built in inference mode
    ctx.mark_non_differentiable(output[1])


@first_order
def _differentiate(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse = ctx.saved_tensors
    return *attention_backward(q, k, v, *ctx.settings, dout, out, lse), None, None, None


attention_forward.register_autograd(_differentiate, setup_context=_save)


def _register_flops(ops: list[Any], direction: str) -> None:
    """Count visible pairs only, with the textbook number of matrix products."""

    @register_flop_formula(ops, get_raw=True)
    def count(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, *_: Any, **__: Any) -> int:
        unknown = isinstance(spans, FakeTensor)  # then the dense count is the only bound there is
        pairs = q.shape[0] * k.shape[0] if unknown else visible_pairs(to_numpy(spans))
        return 2 * PRODUCTS[direction] * pairs * q.shape[1] * q.shape[2]


_register_flops([torch.ops.vlkernels.attention_forward, torch.ops.vlkernels.attention_forward_into], "forward")
_register_flops([torch.ops.vlkernels.attention_backward, torch.ops.vlkernels.attention_backward_into], "backward")

"""Attention's result, kept from a checkpointed layer's first run for its second."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vlkernels.layout.transfers import usable_beside
from vlkernels.ops.attention.registered import attention_backward, attention_forward
from vlkernels.ops.derivatives import first_order

Softmax = tuple[Tensor, Tensor]  # the output and the log-sum-exp


class Memo:
    """Of one layer and one pack. It answers once: the first call in backward, after exactly one call in forward."""

    def __init__(self) -> None:
        self.result: Softmax | None = None
        self.calls = 0


def recalled(memo: Memo | None, compute: Callable[[], Softmax]) -> Softmax:
    if memo is None:
        return compute()
    kept, memo.result, memo.calls = memo.result, None, memo.calls + 1
    in_backward = torch._C._current_graph_task_id() != -1
    if kept is not None and in_backward:
        return kept
    out, lse = compute()
    if memo.calls == 1 and not in_backward:
        memo.result = out.detach(), lse
    return out, lse


def attention_with_memo(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, backend: str, memo: Memo | None
) -> Tensor:
    settings = usable_beside(spans, q), scale, backend
    return attention_forward(q, k, v, *settings)[0] if memo is None else _Attention.apply(q, k, v, settings, memo)


class _Attention(torch.autograd.Function):
    """Saves the same tensors whether it computes or recalls, as a checkpoint demands."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, settings: tuple[Any, ...], memo: Memo) -> Tensor:
        out, lse = recalled(memo, lambda: attention_forward(q, k, v, *settings))
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.settings = settings
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        return *attention_backward(q, k, v, *ctx.settings, dout, out, lse), None, None

"""A gated delta net's two steps over sequences laid end to end, each of which goes on from a past of its own.

flash-linear-attention serves them where it can. Elsewhere they are registered ops in PyTorch, which keep only their
inputs for backward, as its kernels do.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from vlkernels.ops.delta_net import library, naive
from vlkernels.ops.derivatives import first_order, registered_op


def convolve(x: Tensor, weight: Tensor, history: Tensor, lengths: Sequence[int], backend: str) -> Tensor:
    """SiLU of a causal depthwise convolution of [tokens, channels] by [channels, kernel].

    `history` is [sequences, kernel - 1, channels]: the rows before each sequence. No length is 0.
    """
    if library.CONVOLUTION.serves((x, weight, history), lengths, backend):
        return library.convolve(x, weight, history, lengths)
    return _convolve(x, weight, history, lengths)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, lengths: Sequence[int], backend: str
) -> tuple[Tensor, Tensor]:
    """The outputs, like `v`, and each sequence's final state. `naive.py` gives the rule.

    `q` and `k` are [tokens, key heads, key dim], and not yet of unit length. `v` is [tokens, value heads, value dim],
    `g` and `beta` are [tokens, value heads], and `state` is [sequences, value heads, key dim, value dim] in fp32.
    """
    if library.RULE.serves((q, k, v, g, beta, state), lengths, backend):
        return library.delta_rule(q, k, v, g, beta, state, lengths)
    return _delta_rule(q, k, v, g, beta, state, lengths)


@registered_op("convolve")
def _convolve(x: Tensor, weight: Tensor, history: Tensor, lengths: Sequence[int]) -> Tensor:
    return naive.convolve(x, weight, history, lengths)


@registered_op("convolve_backward")
def _convolve_backward(douts: Sequence[Tensor], inputs: Sequence[Tensor], lengths: Sequence[int]) -> list[Tensor]:
    (dout,), (x, weight, history) = douts, inputs
    return list(naive.convolve_backward(dout, x, weight, history, lengths))


@registered_op("delta_rule")
def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    with torch.autocast(q.device.type, enabled=False):
        return naive.delta_rule(q, k, v, g, beta, state, lengths)


@registered_op("delta_rule_backward")
def _delta_rule_backward(douts: Sequence[Tensor], inputs: Sequence[Tensor], lengths: Sequence[int]) -> list[Tensor]:
    (dout, dfinal), (q, k, v, g, beta, state) = douts, inputs
    with torch.autocast(q.device.type, enabled=False):
        return list(naive.delta_rule_backward(dout, dfinal, q, k, v, g, beta, state, lengths))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *tensors, ctx.lengths = inputs
    ctx.save_for_backward(*tensors)


@first_order
def _differentiate(backward: Any, ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
    return *backward(douts, ctx.saved_tensors, ctx.lengths), None


def _like(*tensors: Tensor) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


_convolve.register_fake(lambda x, *_: x.new_empty(x.shape))
_delta_rule.register_fake(lambda q, k, v, g, beta, state, _: tuple(_like(v, state)))
for _forward, _backward in ((_convolve, _convolve_backward), (_delta_rule, _delta_rule_backward)):
    _backward.register_fake(lambda douts, inputs, _: _like(*inputs))
    _forward.register_autograd(partial(_differentiate, _backward), setup_context=_save)


@register_flop_formula(torch.ops.vlkernels.convolve)
def _convolution_flops(x: Sequence[int], weight: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * x[0] * x[1] * weight[1]


@register_flop_formula(torch.ops.vlkernels.delta_rule)
def _rule_flops(q: Sequence[int], k: Sequence[int], v: Sequence[int], *_: Any, **__: Any) -> int:
    """The chunked form's products: three with the state, and five within a chunk."""
    return 2 * v[0] * v[1] * (3 * k[2] * v[2] + naive.CHUNK * (3 * k[2] + 2 * v[2]))


register_flop_formula(torch.ops.vlkernels.convolve_backward)(lambda _, inputs, *a, **k: 2 * _convolution_flops(*inputs))
register_flop_formula(torch.ops.vlkernels.delta_rule_backward)(lambda _, inputs, *a, **k: 2 * _rule_flops(*inputs))

"""The log-softmax of the head, gathered at the sampled tokens."""

from typing import Any

import torch
from torch import Tensor

from vlkernels.ops.backend import sum_dtype
from vlkernels.ops.choice import uses_kernel


def token_logprobs(logits: Tensor, targets: Tensor, temperature: float, entropy: bool, backend: str) -> Tensor:
    """[rows, vocabulary] -> [rows, 1] in fp32, or [rows, 2] with the entropy."""
    if uses_kernel("logprob", backend, logits):
        return _forward(logits, targets, temperature)[:, : 1 + entropy]
    logprobs = (logits.to(sum_dtype(logits.dtype)) / temperature).log_softmax(-1)
    columns = [logprobs.gather(1, targets[:, None])]
    if entropy:
        columns.append(-(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(1, keepdim=True))
    return torch.cat(columns, dim=1)


@torch.library.custom_op("vlkernels::logprob", mutates_args=())
def _forward(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    from vlkernels.kernels import logprob as kernel

    return kernel.forward(logits, targets, temperature)


@torch.library.custom_op("vlkernels::logprob_backward", mutates_args=())
def _backward(dresults: Tensor, logits: Tensor, targets: Tensor, results: Tensor, temperature: float) -> Tensor:
    from vlkernels.kernels import logprob as kernel

    return kernel.backward(dresults, logits, targets, results, temperature)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], output)
    ctx.temperature = inputs[2]


def _differentiate(ctx: Any, dresults: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(dresults, *ctx.saved_tensors, ctx.temperature), None, None


_forward.register_fake(lambda logits, *_: logits.new_empty((logits.shape[0], 3), dtype=torch.float32))
_backward.register_fake(lambda _, logits, *rest: logits.new_empty(logits.shape))
_forward.register_autograd(_differentiate, setup_context=_save)

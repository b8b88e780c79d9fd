"""The log-softmax of the head, gathered at the sampled tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.transfers import to_device
from vlkernels.ops.choice import checked, uses_kernel
from vlkernels.ops.derivatives import first_order, registered_op
from vlkernels.ops.dtypes import sum_dtype as sum_dtype
from vlkernels.ops.examples import random_like
from vlkernels.ops.logprob import naive


def token_logprobs(logits: Tensor, targets: Tensor, temperature: float, entropy: bool, backend: str) -> Tensor:
    """[rows, vocabulary] -> [rows, 1] in fp32, or [rows, 2] with the entropy."""
    if uses_kernel("logprob", backend, logits):
        return _forward(logits, targets, temperature)[:, : 1 + entropy]
    return naive.scores(logits, targets, temperature, entropy)


def _example(generator: np.random.Generator, logits: Tensor, *_: Any) -> tuple[Tensor, Tensor, float]:
    targets = to_device(generator.integers(logits.shape[1], size=3), logits.device)
    return 3 * random_like(logits, len(targets), generator), targets, 0.8


def _example_backward(generator: np.random.Generator, dresults: Tensor, logits: Tensor, *_: Any) -> tuple[Any, ...]:
    logits, targets, temperature = _example(generator, logits)
    results = naive.forward(logits, targets, temperature)
    return random_like(dresults, len(logits), generator), logits, targets, results, temperature


@registered_op("logprob")
@checked("logprob", "forward", naive.forward, _example)
def _forward(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    from vlkernels.ops.logprob import kernel

    return kernel.forward(logits, targets, temperature)


@registered_op("logprob_backward")
@checked("logprob", "backward", naive.backward, _example_backward)
def _backward(dresults: Tensor, logits: Tensor, targets: Tensor, results: Tensor, temperature: float) -> Tensor:
    from vlkernels.ops.logprob import kernel

    return kernel.backward(dresults, logits, targets, results, temperature)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], output)
    ctx.temperature = inputs[2]


@first_order
def _differentiate(ctx: Any, dresults: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(dresults, *ctx.saved_tensors, ctx.temperature), None, None


_forward.register_fake(lambda logits, *_: logits.new_empty((logits.shape[0], 3), dtype=torch.float32))
_backward.register_fake(lambda _, logits, *rest: logits.new_empty(logits.shape))
_forward.register_autograd(_differentiate, setup_context=_save)

"""LoRA's updates in a decoding step: those of all the projections of one input, in one launch.

A step has so few tokens that its time goes to launches, and training's form takes two casts and two products for each
adapter. Here the adapters are cast and stacked once for a whole rollout.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlkernels.ops.choice import EXAMPLE_ROWS, checked, uses_kernel
from vlkernels.ops.derivatives import registered_op
from vlkernels.ops.examples import random_like
from vlkernels.ops.step_lora import naive

MAX_TOKENS = 256
MAX_PROJECTIONS, MAX_RANK = 4, 128


class StackedAdapters(NamedTuple):
    """Copies of some adapters of one input, padded with zeros to one size."""

    downs: Tensor  # [projections, rank, in]
    ups: Tensor  # [projections, widest, rank], times each one's scale
    widths: list[int]

    @classmethod
    def of(cls, adapters: Sequence[tuple[Tensor, Tensor, float]], dtype: torch.dtype) -> "StackedAdapters":
        """Each adapter is A, [rank, in]; B, [out, rank]; and its scale."""
        widths, rank = [len(up) for _, up, _ in adapters], max(len(down) for down, _, _ in adapters)
        first = adapters[0][0]
        downs = first.new_zeros((len(adapters), rank, first.shape[1]), dtype=dtype)
        ups = first.new_zeros((len(adapters), max(widths), rank), dtype=dtype)
        for index, (down, up, scale) in enumerate(adapters):
            downs[index, : len(down)], ups[index, : len(up), : len(down)] = down, up * scale
        return cls(downs, ups, widths)


def step_updates(x: Tensor, adapters: StackedAdapters, backend: str) -> list[Tensor]:
    """Return `x @ A.T @ B.T`, [tokens, out] and contiguous, for each adapter. It has no gradient."""
    flat = (_updates if uses_kernel("step_lora", backend, x) else naive.updates)(x.contiguous(), *adapters)
    return [part.view(len(x), -1) for part in flat.split([len(x) * width for width in adapters.widths])]


def _example(
    generator: np.random.Generator, x: Tensor, downs: Tensor, ups: Tensor, widths: list[int]
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    downs, ups = (random_like(weights, len(widths), generator) / weights.shape[2] ** 0.5 for weights in (downs, ups))
    return random_like(x, EXAMPLE_ROWS, generator), downs, ups, widths


@registered_op("step_lora")
@checked("step_lora", "forward", naive.updates, _example)
def _updates(x: Tensor, downs: Tensor, ups: Tensor, widths: list[int]) -> Tensor:
    from vlkernels.ops.step_lora import kernel

    return kernel.updates(x, downs, ups, widths)


_updates.register_fake(lambda x, downs, ups, widths: x.new_empty(len(x) * sum(widths)))

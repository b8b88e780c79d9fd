"""Gradient caching, which trains a loss on sequences that run in different packs, with one pack's graph at a time.

1. Run all the packs but the first without a graph, and keep their log-probs.
2. Run the first with a graph. Compute the loss on its log-probs and the kept ones, and record its gradient for those.
3. Run each of the others again with a graph, and backpropagate the recorded gradient.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

_OUT_OF_ORDER = "this pack's losses belong to an earlier one; run a plan's packs once, in order"


class GradientCache:
    """Holds a plan's log-probs and gradients between those steps, as [scored tokens, 1 or 2] for each row."""

    def __init__(self) -> None:
        self._values: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}

    def keep(self, values: Mapping[int, Tensor]) -> None:
        self._values.update(values)

    def take(self, rows: Sequence[int]) -> dict[int, Tensor]:
        """Return the kept values of these rows, as leaves for the loss."""
        if not all(row in self._values for row in rows):
            raise RuntimeError("a plan that is cut with rescore needs score_ahead before its first loss")
        return {row: self._values.pop(row).requires_grad_(torch.is_grad_enabled()) for row in rows}

    def record(self, loss: Tensor, leaves: Mapping[int, Tensor]) -> None:
        """Keep the loss's gradient for the leaves that `take` gave."""
        gradients = torch.autograd.grad(loss, list(leaves.values()), retain_graph=True, materialize_grads=True)
        self._gradients.update(zip(leaves, gradients, strict=True))

    def with_gradient(self, rows: Sequence[int]) -> list[int]:
        """Return those of the rows whose recorded gradient is not zero, and forget the others."""
        if not all(row in self._gradients for row in rows):
            raise RuntimeError(_OUT_OF_ORDER)
        flags = torch.stack([self._gradients[row].any() for row in rows]).tolist() if rows else []
        for row in (row for row, has_gradient in zip(rows, flags, strict=True) if not has_gradient):
            del self._gradients[row]
        return [row for row in rows if row in self._gradients]

    def replay(self, values: Mapping[int, Tensor]) -> Tensor:
        """Return a zero whose gradient for these recomputed values is the recorded one."""
        if not all(row in self._gradients for row in values):
            raise RuntimeError(_OUT_OF_ORDER)
        return surrogate(list(values.values()), [self._gradients.pop(row) for row in values])


def surrogate(tensors: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """Return a zero whose gradient for each tensor is the given one. The tensors may differ in their first size."""
    values = torch.cat(list(tensors))
    linear = (values * torch.cat(list(gradients)).to(values.device)).sum()
    return linear - linear.detach()

"""Activation budgets that lead to a wanted step of the ladder."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from vlkernels.memory.checkpoint_levels import PackBytes
from vlkernels.runtime.checkpoint_policy import Budget


@contextmanager
def budget_for_step(step: int) -> Iterator[list[float]]:
    """Any budget that is given counts as exactly what that step needs. Those sizes join the list."""
    choose, budgets = Budget.level_for, []

    def level_for(budget: Budget, sizes: PackBytes, offload: bool = False, start: int = 0) -> int:
        budgets.append(sizes.peak(step, offload))
        return choose(Budget(budgets[-1], budget.cpu_bytes, is_given=True), sizes, offload, start)

    with patch.object(Budget, "level_for", level_for):
        yield budgets

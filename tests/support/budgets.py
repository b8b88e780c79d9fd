"""Budgets that lead to a wanted step of the ladder, and a count of what is then run again."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

from torch.utils._python_dispatch import TorchDispatchMode

from vlkernels.runtime.retention import Budget


@contextmanager
def budget_for_step(step):
    """Any budget that is given counts as exactly what that step needs."""
    choose = Budget.step_for

    def step_for(budget, sizes, offload=False, start=0):
        return choose(Budget(sizes.peak(step, offload), budget.cpu_bytes, is_given=True), sizes, offload, start)

    with patch.object(Budget, "step_for", step_for):
        yield


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count[function._opname] += 1
        return function(*args, **(kwargs or {}))

    @property
    def attention(self):
        return self.count["attention_forward"] + self.count["attention_forward_into"]

"""A count of the ops that run."""

from collections import Counter

from torch.utils._python_dispatch import TorchDispatchMode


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

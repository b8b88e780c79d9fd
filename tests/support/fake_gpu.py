"""The memory of a GPU that is not there, and the rules that a real one would hold our calls to."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vlkernels.runtime import checkpoint_policy


def fake_memory(monkeypatch, free=62, reserved=16, allocated=16, fraction=1.0, cpu=500):
    """What an H100 and its machine say of their memory, in GiB, in a process that has not been warned yet."""
    answers = {
        "mem_get_info": (free * 2**30, 80 * 2**30),
        "memory_reserved": reserved * 2**30,
        "memory_allocated": allocated * 2**30,
        "get_per_process_memory_fraction": fraction,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    monkeypatch.setattr(checkpoint_policy, "available_cpu_bytes", lambda: cpu * 2**30)
    monkeypatch.setattr(checkpoint_policy, "_warned", set())


class DeviceRules(TorchDispatchMode):
    """Counts calls, and copies between the CPU and the GPU. Our ops' fake kernels take any devices; this does not."""

    def __init__(self):
        super().__init__()
        self.calls, self.copies = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls[function._opname] += 1
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        if function.namespace == "vlkernels":
            on_cpu = [x for x in tensors if not x.is_cuda]
            span_table = args[3:4] if function._opname.startswith("attention") else ()
            assert list(map(id, on_cpu)) == list(map(id, span_table)), f"{function} was given a CPU tensor"
        elif function.namespace == "aten":
            self.copies += len({x.device.type for x in tensors if x.ndim}) > 1
        return result

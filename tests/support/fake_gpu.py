"""An H100 that is not there, and the rules that a real one would hold our calls to."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from instruments.fake_gpu import fake_h100 as fake_h100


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

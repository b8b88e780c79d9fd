"""An H100 that is not there: fake `cuda` tensors, and answers to the questions that are asked about a device."""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vlkernels.ops.attention import choice


@contextmanager
def fake_h100(flash=(), capability=(9, 0), cudnn=92_400):
    """`flash` are the flash-attn libraries that count as installed."""
    answers = {
        "torch.cuda.get_device_capability": capability,
        "torch.backends.cudnn.version": cudnn,
        "torch.cuda.get_device_name": "Fake H100",
        "torch.cuda.get_device_properties": SimpleNamespace(
            multi_processor_count=132, major=9, minor=0, memory_clock_rate=2_619_000, memory_bus_width=5120
        ),
        "torch.cuda.current_device": 0,
        "torch.cuda.is_current_stream_capturing": False,
        "vlkernels.ops.attention.library_flash.installed": list(flash),
        "vlkernels.ops.attention.kernels.launchers.on_device_of": nullcontext(),
        "vlkernels.ops.launching._interpreter_knows_bfloat16": True,
    }
    with ExitStack() as stack:
        for target, answer in answers.items():
            stack.enter_context(patch(target, lambda *_, answer=answer, **__: answer))
        choice._routes.cache_clear()
        stack.callback(choice._routes.cache_clear)
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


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

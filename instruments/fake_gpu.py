"""An H100 that is not there: fake `cuda` tensors, and answers to the questions that are asked about a device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

from torch._subclasses.fake_tensor import FakeTensorMode

from vlkernels.ops.attention import choice
from vlkernels.ops.attention.library_flash import FlashLibrary


@contextmanager
def fake_h100(
    flash: Sequence[FlashLibrary] = (), capability: tuple[int, int] = (9, 0), cudnn: int | None = 92_400
) -> Iterator[None]:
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

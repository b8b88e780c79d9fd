"""Where Triton kernels run: on a GPU, or on the CPU under `TRITON_INTERPRET=1`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret


def _interpreted_range(*bounds: Any, **hints: Any) -> Iterator[int]:
    # Triton 3.6's interpreter cannot turn a runtime bound into an int under numpy 2.4.
    return iter(range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else int(bound) for bound in bounds)))


runtime_range = _interpreted_range if INTERPRETED else tl.range

# The interpreter sets itself up anew for every call of a jitted helper, which is most of its time.
device_function = (lambda function: function) if INTERPRETED else triton.jit


def architecture() -> int:
    """The compute capability that kernels are built for, such as 90. The interpreter runs the H100's tiles."""
    if INTERPRETED:
        return 90
    arch = triton.runtime.driver.active.get_current_target().arch
    return arch if isinstance(arch, int) else 0


def why_unsupported(tensor: torch.Tensor) -> str | None:
    """Why Triton cannot reach this tensor, or would get it wrong."""
    if not INTERPRETED and not tensor.is_cuda:
        return (
            f"needs CUDA tensors, got {tensor.device}; use backend='auto', "
            "or set TRITON_INTERPRET=1 before Python starts"
        )
    if INTERPRETED and tensor.dtype == torch.bfloat16 and not _interpreter_knows_bfloat16():
        return "is interpreted, and Triton's interpreter computes bfloat16 wrongly; use float32 or float16"
    return None


def on_device_of(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """On the device of the first argument."""
    with on_device_of(arguments[0]):
        kernel[grid](*arguments, **constants)


@triton.jit
def _double_kernel(x: tl.tensor) -> None:
    value = tl.load(x)
    tl.store(x, value + value)


def _interpreter_knows_bfloat16() -> bool:
    value = torch.full((1,), 1.5, dtype=torch.bfloat16, device="cpu")
    _double_kernel[(1,)](value)
    return value.item() == 3.0

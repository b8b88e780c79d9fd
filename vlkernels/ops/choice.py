"""Whether a fused Triton kernel serves a call, and a record of what has served."""

import importlib.util
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.limits import BACKENDS
from vlkernels.ops import checks
from vlkernels.ops.dtypes import dtype_name
from vlkernels.ops.examples import layout_of, random_like

HAS_TRITON = importlib.util.find_spec("triton") is not None
EXAMPLE_ROWS = 19  # an odd number, so that the last program is not full

Function = TypeVar("Function", bound=Callable[..., Any])
Example = Callable[..., Sequence[Any]]

served: defaultdict[str, set[str]] = defaultdict(set)  # by op, what has run it in this process


def check_backend_name(name: str) -> None:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"backend must be 'auto' or one of {', '.join(map(repr, BACKENDS))}, got {name!r}")


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def uses_kernel(kernel: str, backend: str, tensor: Tensor) -> bool:
    """Whether the call goes to a fused op, and not to plain PyTorch."""
    wanted = backend == "triton" or (backend != "torch" and on_gpu(tensor))
    return (wanted and HAS_TRITON and tensor.dtype != torch.float64) or _note_torch(kernel)


@torch.compiler.assume_constant_result
def _note_torch(kernel: str) -> bool:
    served[kernel].add("torch")
    return False


def random_rows(generator: np.random.Generator, *arguments: Any) -> list[Any]:
    """The example of a row-wise kernel. Tensors of one dimension are weights, and keep their size."""
    return [random_like(x, EXAMPLE_ROWS if x.ndim > 1 else len(x), generator) if _is_float(x) else x for x in arguments]


def checked(
    kernel: str,
    direction: str,
    reference: Callable[..., Any],
    example: Example = random_rows,
    dense: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """Decorates a Triton launcher. A variant that has not passed its check runs on `reference`.

    `example` turns a generator and a call's arguments into small ones. `dense` stands in for a reference that cannot
    run in float64.
    """

    def decorate(launcher: Function) -> Function:
        def measure(arguments: Sequence[Any]) -> float:
            def results(function: Callable[..., Any], exact: bool = False) -> list[Tensor]:
                small = example(np.random.default_rng(0), *arguments)  # anew, since a kernel may write into them
                result = function(*(x.double() if exact and _is_float(x) else x for x in small))
                return [result] if isinstance(result, Tensor) else list(result)

            plain = dense or reference
            return checks.error_ratio(results(launcher), results(plain), results(plain, exact=True))

        @wraps(launcher)
        def run(*arguments: Any) -> Any:
            from vlkernels.ops import launching

            narrowest = min(filter(_is_float, arguments), key=Tensor.element_size, default=arguments[0])
            if reason := launching.why_unsupported(narrowest):
                raise ValueError(f"the 'triton' back end {reason}")
            layouts = (layout_of(x) for x in arguments if x is None or isinstance(x, Tensor))
            variant = f"{direction}, {dtype_name(narrowest.dtype)}; {', '.join(layouts)}"
            is_sound = checks.passes(kernel, variant, narrowest, lambda: measure(arguments))
            served[kernel].add("triton" if is_sound else "torch")
            return (launcher if is_sound else reference)(*arguments)

        return cast(Function, run)

    return decorate


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()

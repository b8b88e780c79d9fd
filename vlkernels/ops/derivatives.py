"""Our ops have a first derivative in reverse mode. Asking for any other raises, where PyTorch would drop it."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad
from torch.library import CustomOpDef

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def first_order(backward: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a backward function raise under `create_graph=True`, which is when autograd is on inside it.

    PyTorch's `once_differentiable` defers its error to a node that `torch.autograd.grad` prunes from the graph.
    """

    @wraps(backward)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "vlkernels has no second derivative, but this backward pass has create_graph=True; leave that out, or "
                "compute the gradient penalty or Hessian on an unpatched model with attn_implementation='eager'"
            )
        _refuse_forward_mode()
        return backward(*args, **kwargs)

    return run


def registered_op(name: str, mutates: Sequence[str] = ()) -> Callable[[Callable[..., object]], CustomOpDef]:
    """Register a function as `torch.ops.vlkernels.<name>`. A plain custom op gives a zero tangent in forward mode."""

    def register(function: Callable[..., object]) -> CustomOpDef:
        @wraps(function)
        def run(*args: object) -> object:
            _refuse_forward_mode()
            return function(*args)

        return torch.library.custom_op(f"vlkernels::{name}", run, mutates_args=mutates)

    return register


def _refuse_forward_mode() -> None:
    if forward_ad._current_level >= 0:
        raise RuntimeError(
            "vlkernels has no forward-mode derivative, but this call is inside torch.func.jvp or a dual level; "
            "use backward, or an unpatched model with attn_implementation='eager'"
        )

"""Running a row-wise function, such as an MLP, a tile of tokens at a time in both directions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from vlkernels.ops.derivatives import first_order
from vlkernels.ops.module_state import ModuleState


@torch.compiler.disable
def tiled(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    parameters: Sequence[Tensor],
    tiles: int,
    modules: Sequence[nn.Module] = (),
    rerun: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """`function(x)` for [batch, tokens, width] in and out, keeping only `x`. Backward runs each tile again.

    `parameters` are all that `function` trains. Each gets its gradient once, as DDP and FSDP expect. `modules`
    are those that it calls. `rerun` takes its place in backward, which reads nothing of the result but its graph.

    Saving and computing are separate steps, in that order. A checkpoint around the layer stops at the last thing
    saved, so its second run skips the compute, and tiling costs no more FLOPs than that checkpoint alone.
    """
    handle = _SaveAndDifferentiate.apply(rerun or function, tiles, ModuleState(*modules), x, *parameters)
    return _Compute.apply(function, tiles, x.detach(), handle)


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[[Tensor], Tensor], tiles: int, x: Tensor, handle: Tensor) -> Tensor:
        with _Conditions(x).same_autocast():  # without its cache, which must not keep casts made with autograd off
            if tiles == 1:
                return function(x).to(x.dtype).detach()
            out = x.new_empty(x.shape)
            for tile, place in zip(x.tensor_split(tiles, dim=1), out.tensor_split(tiles, dim=1), strict=True):
                place.copy_(function(tile))
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, dout


class _SaveAndDifferentiate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: Callable[[Tensor], Tensor], tiles: int, state: ModuleState, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.state = state
        ctx.function, ctx.tiles, ctx.parameters, ctx.conditions = function, tiles, parameters, _Conditions(x)
        return x.new_zeros(()).expand_as(x)  # only its gradient matters

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        dx = x.new_empty(x.shape)
        totals: list[Tensor | None] = [None] * len(ctx.parameters)
        with ctx.state.restored(), ctx.conditions.same_random_numbers():
            for tile, dtile, place in zip(*(t.tensor_split(ctx.tiles, dim=1) for t in (x, dout, dx)), strict=True):
                inputs = [tile.detach().requires_grad_(), *ctx.parameters]
                with torch.enable_grad(), ctx.conditions.same_autocast():
                    out = ctx.function(inputs[0])
                _check_leaves(out, inputs)
                first, *rest = torch.autograd.grad(out, inputs, dtile, allow_unused=True)
                place.copy_(first)
                totals = [_add(total, part) for total, part in zip(totals, rest, strict=True)]
        return None, None, None, dx, *totals


class _Conditions:
    """The random state and autocast of the first run."""

    def __init__(self, x: Tensor) -> None:
        self._device_type = "cuda" if x.is_cuda else "cpu"
        self._cpu_state = torch.get_rng_state()
        self._devices, self._device_states = get_device_states(x) if x.is_cuda else ([], [])
        self._autocast = torch.get_autocast_dtype(self._device_type), torch.is_autocast_enabled(self._device_type)

    def same_autocast(self) -> torch.autocast:
        return torch.autocast(self._device_type, *self._autocast, cache_enabled=False)

    @contextmanager
    def same_random_numbers(self) -> Iterator[None]:
        with torch.random.fork_rng(self._devices):
            torch.set_rng_state(self._cpu_state)
            set_device_states(self._devices, self._device_states, device_type="cuda")
            yield


def _add(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return part if total is None else total if part is None else total + part


def _check_leaves(out: Tensor, inputs: Sequence[Tensor]) -> None:
    """A trained tensor that is not among the inputs would silently get no gradient."""
    known = {torch.autograd.graph.get_gradient_edge(tensor).node for tensor in inputs}
    todo = [out.grad_fn]
    while todo:
        node = todo.pop()
        if node is not None and node not in known:
            if hasattr(node, "variable"):
                raise RuntimeError(
                    "the MLP uses a trained tensor that is not one of its parameters, so it cannot be tiled; "
                    "register the tensor on the module, or call vlkernels.patch(model, tile_mlp=False)"
                )
            known.add(node)
            todo += [child for child, _ in node.next_functions]

"""Counts memory, FLOPs and traffic while real code runs on meta tensors."""

import math
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry


def meta_as_gpu() -> Any:
    """A context in which meta tensors take the fused ops, as a GPU's do."""
    return patch("vlkernels.ops.choice.on_gpu", lambda tensor: tensor.is_meta)


class Meter(TorchDispatchMode):
    """Memory is the storage of live meta tensors: no allocator slack, and no workspace inside a kernel."""

    def __init__(self, existing: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.live = self.peak = self.flops = self.sent = 0
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)
        self._sizes: dict[int, int] = {}  # by the storage's id
        self._patches = ExitStack()

    def __enter__(self) -> "Meter":
        self._patches.enter_context(meta_as_gpu())
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        self._patches.close()
        super().__exit__(*error)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.ops.aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0]  # an offload: there are no values to copy, and the host's pages stay untouched
        if function is torch.ops.c10d.send.default:
            self.sent += sum(tensor.nbytes for tensor in args[0])
        result = _run_remembering_shapes(function, args, kwargs)
        if function._overloadpacket in flop_registry:
            self.flops += flop_registry[function._overloadpacket](*args, **kwargs, out_val=result)
        for tensor in [result] if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_meta:
                self.track(tensor)
        return result

    def track(self, tensor: Tensor) -> None:
        storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()  # a DTensor holds only its shard
        if storage not in self._known:
            self._known.add(storage)
            self._set_size(id(storage), storage.nbytes())
            weakref.finalize(storage, self._release, id(storage))

    def following_resizes(self) -> Any:
        """A context for FSDP2, which frees and refills storages without an operator."""
        stock = torch.UntypedStorage.resize_

        def resize(storage: torch.UntypedStorage, size: int) -> Any:
            if id(storage) in self._sizes:
                self._set_size(id(storage), size)
            return stock(storage, size)

        return patch.object(torch.UntypedStorage, "resize_", resize)

    def _set_size(self, key: int, size: int) -> None:
        self.live += size - self._sizes.get(key, 0)
        self.peak = max(self.peak, self.live)
        self._sizes[key] = size

    def _release(self, key: int) -> None:
        self.live -= self._sizes.pop(key)


class TrafficMeter(Meter):
    """Also the bytes that ops read and write, with no credit for caches. A broadcast dimension counts once."""

    moved = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = super().__torch_dispatch__(function, types, args, kwargs), function._opname
        if function.is_view or function.namespace == "c10d" or "empty" in name or name in _FREE:
            return result
        # An `out` is among the results. What is overwritten is not read, and a lookup reads only what it gives.
        inputs = [*args[name in ("copy_", "zero_", "fill_") :], *(v for k, v in (kwargs or {}).items() if k != "out")]
        inputs = [] if name.startswith("new_") or name.endswith("_like") else inputs
        inputs = result if name in ("embedding", "index", "index_select", "gather") else inputs
        for tensor in tree_leaves((inputs, result)):
            if isinstance(tensor, Tensor) and tensor.is_meta:
                sizes = (
                    size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
                )
                self.moved += math.prod(sizes) * tensor.element_size()
        return result


_FREE = ("_unsafe_view", "detach", "lift_fresh")
_shapes: dict[Any, tuple[Any, ...]] = {}


def _run_remembering_shapes(function: Any, args: Any, kwargs: Any) -> Any:
    """Most meta kernels are slow Python, and every layer asks them the same. This skips those with one new output."""
    tensors = [value for value in args if isinstance(value, Tensor)]
    simple = function.namespace == "aten" and not kwargs and not any(isinstance(value, list) for value in args)
    if not simple or not tensors or not all(type(t) in (Tensor, torch.nn.Parameter) and t.is_meta for t in tensors):
        return function(*args, **kwargs)
    key = function, *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else (type(x), x) for x in args)
    if known := _shapes.get(key):
        return torch.empty_strided(*known[:2], dtype=known[2], device="meta")
    result = function(*args)
    if isinstance(result, Tensor) and all(result.untyped_storage() is not t.untyped_storage() for t in tensors):
        _shapes[key] = result.shape, result.stride(), result.dtype
    return result


class StockOnMeta(TorchFunctionMode):
    """Lets the stock model run on meta tensors: its index tensors stay real, and its attention is the flash kernel."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.backward:  # a mode is off inside a call that it handles, but backward runs layers again
            gradient = torch.ones_like(args[0]) if kwargs["gradient"] is None else kwargs["gradient"]
            with self:
                return _engine_run_backward(args, (gradient,), False, False, (), True, True)
        if function is torch.nn.functional.scaled_dot_product_attention:
            return torch.ops.aten._scaled_dot_product_flash_attention(*args[:3], is_causal=kwargs["is_causal"])[0]
        if function is Tensor.to and args[0].dtype == torch.bool:
            return args[0]
        if function is Tensor.expand_as:
            return args[0].expand(args[1].shape)
        tensors = [value for value in tree_leaves(args) if isinstance(value, Tensor)]
        if len({tensor.is_meta for tensor in tensors}) > 1:
            if function in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple):
                index = [
                    part
                    for item in args[1]
                    for part in (item.nonzero().unbind(1) if getattr(item, "dtype", None) == torch.bool else [item])
                ]
                args = (args[0], tuple(index), *args[2:])
            args = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args)
        return function(*args, **kwargs)

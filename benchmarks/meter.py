"""Counts memory, FLOPs and traffic while real code runs on meta tensors."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry


class Meter(TorchDispatchMode):
    """Memory is the storage of live meta tensors: no allocator slack, and no workspace inside a kernel."""

    def __init__(self, existing: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.live = self.peak = self.flops = self.sent = 0
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.ops.aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0]  # an offload: there are no values to copy, and the host's pages stay untouched
        if function is torch.ops.c10d.send.default:
            self.sent += sum(tensor.nbytes for tensor in args[0])
        result = function(*args, **kwargs)
        if function._overloadpacket in flop_registry:
            self.flops += flop_registry[function._overloadpacket](*args, **kwargs, out_val=result)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_meta:
                self._track(tensor.untyped_storage())
        return result

    def _track(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._known:
            self._known.add(storage)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size: int) -> None:
        self.live -= size


class StockOnMeta(TorchFunctionMode):
    """Lets the stock model run on meta tensors: its index tensors stay real, and its attention is the flash kernel."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            return torch.ops.aten._scaled_dot_product_flash_attention(*args[:3], is_causal=kwargs["is_causal"])[0]
        if function is Tensor.to and args[0].dtype == torch.bool:
            return args[0]
        if any(isinstance(value, Tensor) and value.is_meta for value in tree_leaves(args)):
            if function in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple):
                index = [
                    part
                    for item in args[1]
                    for part in (item.nonzero().unbind(1) if getattr(item, "dtype", None) == torch.bool else [item])
                ]
                args = (args[0], tuple(index), *args[2:])
            args = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args)
        return function(*args, **kwargs)

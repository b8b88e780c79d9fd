"""Noticing a decoder that computes with a token's index in the batch.

In a pack that index is not the token's position. Llama 4, for one, scales its queries by it, but only past 8,192
tokens, where no short comparison would see it.
"""

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten
_ARITHMETIC = (aten._to_copy, aten.embedding, aten.mm, aten.bmm, aten.floor_divide, aten.repeat, aten.cat, aten.stack)


class IndexWatch(TorchDispatchMode):
    """Follows each `arange` over the tokens. `use` names the first op that turns one into floating-point values.

    Gathering and scattering by an index, as experts do, is no such use.
    """

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens, self._indexes = tokens, WeakIdKeyDictionary()
        self.use: str | None = None

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        result, op = func(*args, **(kwargs or {})), func.overloadpacket
        if not isinstance(result, Tensor):
            return result
        carries = func.is_view or torch.Tag.pointwise in func.tags or op in _ARITHMETIC
        from_index = carries and any(isinstance(x, Tensor) and x in self._indexes for x in tree_leaves(args))
        if from_index or (op is aten.arange and len(result) == self._tokens):
            self._indexes[result] = True
            if result.is_floating_point() and self.use is None:
                self.use = op.__name__.strip("_")
        return result

"""Refusing a backward pass whose weights are not those of its forward.

Autograd's version counters miss a write through `.data`, which is how PEFT merges and many optimizers step. The stock
model survives that under autocast, since it keeps the weights' casts. Ours reads the weights again, whatever the
activation budget keeps, so the values themselves are compared: each weight is read once more in each direction.
"""

from collections.abc import Iterable, Sequence
from math import gcd

import torch
from torch import Tensor, nn

from vlkernels.layout.transfers import has_values
from vlkernels.ops.module_state import changed_error, weights_of
from vlkernels.runtime.stored_weights import fsdp_parameters, stored

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def guard_weights(modules: Iterable[nn.Module], outputs: Iterable[Tensor]) -> None:
    """Make backward raise, on reaching any of `outputs`, if the modules' own parameters have changed since now."""
    # A hook on a view is lost when the view is edited in place.
    watched = [output if output._base is None else output._base for output in outputs if output.requires_grad]
    if watched:
        guard = WeightWatch(list(modules))
        for output in watched:
            output.register_hook(guard.check)


class WeightWatch:
    """Remembers the modules' own parameters as they are now."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        # FSDP1 frees its parameters' memory between passes.
        self._weights = [weight for weight in weights_of(modules) if not hasattr(weight.tensor, "_fsdp_flattened")]
        sharded = fsdp_parameters()
        self._sharded = [sharded.get((weight.module, weight.name)) for weight in self._weights]
        self._sums, self._checked_pass = self._checksums(), -1

    def change(self) -> str | None:
        """Say which weight has changed, if any has."""
        for weight, sharded in zip(self._weights, self._sharded, strict=True):
            if sharded is None and weight.has_changed():  # FSDP2 itself swaps tensors and moves their versions
                return f"{weight} was modified or replaced"
        now = self._checksums()
        for places, sums in self._sums.items():
            differ = (now[places] != sums).tolist() if places in now else [True]
            if any(differ):
                return f"{self._weights[places[differ.index(True)]]} was modified"
        return None

    def check(self, _gradient: Tensor) -> None:
        """Raise if one has, as a tensor's hook. It looks once in each backward pass."""
        if self._checked_pass != torch._C._current_graph_task_id():
            self._checked_pass = torch._C._current_graph_task_id()
            if change := self.change():
                raise changed_error(change)

    def _checksums(self) -> dict[tuple[int, ...], Tensor]:
        """Return, for each device, the indices of the weights on it and their checksums, which stay there."""
        by_device: dict[torch.device, dict[int, Tensor]] = {}
        for index, (weight, sharded) in enumerate(zip(self._weights, self._sharded, strict=True)):
            if has_values(weight.tensor) and type(values := stored(weight.tensor, sharded)) is Tensor:
                by_device.setdefault(values.device, {})[index] = checksum(values)
        return {tuple(sums): torch.stack(list(sums.values())) for sums in by_device.values()}


def checksum(values: Tensor) -> Tensor:
    """Sum the bits as the widest integers that fit. That wraps round, so it is exact in any order and needs no copy."""
    flat = values.contiguous().view(-1)
    word = _WORDS[gcd(8, flat.nbytes, flat.storage_offset() * flat.element_size())]
    return flat.view(word).sum(dtype=word).long() if len(flat) else flat.new_zeros((), dtype=torch.int64)

"""What a job keeps for backward, chosen from its activation budget."""

import os
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from glob import glob

import psutil
import torch
from torch import Tensor

from vlkernels.budget import AUTO, OFF, Choice, PackBytes, default_budget, read_budget, size_text
from vlkernels.limits import MAX_TOKENS
from vlkernels.ops.attention.memo import Memo
from vlkernels.transfers import has_values


@dataclass
class Retention:
    """Without `sizes` there is no budget, and the model's own checkpointing holds."""

    sizes: PackBytes | None = None
    step: int = 0  # on the ladder. `plan_job` raises it to the lowest that any rank needs.
    offload: bool = False
    first_layer: int = 0  # of this pipeline stage
    reruns_attention: bool = False  # also in a layer that is kept whole
    _memos: dict[int, Memo] = field(default_factory=dict)

    @property
    def choice(self) -> Choice | None:
        return Choice.at(self.step, len(self.sizes.layers), self.offload) if self.sizes else None

    def memo(self, layer: int) -> Memo | None:
        if torch.compiler.is_compiling() or (choice := self.choice) is None:  # a compiled graph repeats itself
            return None
        index = layer - self.first_layer
        keeps = choice.without_attention <= index and (index < choice.recomputed or self.reruns_attention)
        return self._memos.setdefault(layer, Memo()) if keeps else None


@dataclass(frozen=True)
class Budget:
    """The bytes that a pack may use on this rank now."""

    device_bytes: float
    cpu_bytes: float  # for what is offloaded
    is_given: bool

    @classmethod
    def of(cls, setting: int | str | None, weight: Tensor, device: torch.device, packs: int = 1) -> "Budget | None":
        """`packs` are alive at once, as in a pipeline. None if it is off, or if there is no memory to measure."""
        setting = setting or environment_budget()
        cpu_bytes = psutil.virtual_memory().available / 2 / _ranks_on_this_node() / packs
        if isinstance(setting, int):
            return cls(setting, cpu_bytes, is_given=True)
        if setting == OFF or not has_values(weight):
            return None
        if device.type != "cuda":
            return cls(cpu_bytes, 0, is_given=False)
        return cls(default_budget(_free_bytes(device)) / packs, cpu_bytes, is_given=False)

    def step_for(self, sizes: PackBytes, offload: bool = False, start: int = 0) -> int:
        """A budget that was given is met or refused. The default comes as near as it can, as the sizes are bounds."""
        step = sizes.first_step_within(self.device_bytes, offload, start)
        if not self.is_given:
            return min(sizes.lowest if step is None else step, self._lowest_step(sizes))
        if step is None:
            raise ValueError(
                f"activation_budget is {size_text(self.device_bytes)}, but this pack needs "
                f"{size_text(sizes.peak(sizes.lowest))} on each rank, with every checkpoint in CPU memory; give it "
                "that much, or use more context-parallel ranks, fewer frames or fewer samples in a call"
            )
        return step

    def most_tokens(self, sizes_of: Callable[[int], PackBytes]) -> int:
        """On this rank, at the lowest step that CPU memory allows."""

        def overflows(tokens: int) -> bool:
            sizes = sizes_of(tokens)
            return sizes.peak(self._lowest_step(sizes)) > self.device_bytes

        return 1 + bisect_left(range(2, MAX_TOKENS), True, key=overflows)

    def _lowest_step(self, sizes: PackBytes) -> int:
        layers, size = len(sizes.layers), max((layer.input for layer in sizes.layers), default=0)
        return 2 * layers + min(layers, int(self.cpu_bytes // max(size, 1)))


def environment_budget() -> int | str:
    name = "VLKERNELS_ACTIVATION_BUDGET"
    return read_budget(os.environ.get(name, "").strip() or AUTO, name)


def may_choose() -> bool:
    """Not under a checkpoint or an offload of the caller's: its second run would have to choose alike."""
    return torch.is_grad_enabled() and torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def _free_bytes(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return allowed - torch.cuda.memory_allocated(device)


def _ranks_on_this_node() -> int:
    """Under Ray a worker sees one GPU, and verl sets `LOCAL_WORLD_SIZE` to 1. The device files show them all."""
    local, world = (int(os.environ.get(name) or 1) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE"))
    return max(local, min(world, len(glob("/dev/nvidia[0-9]*"))))

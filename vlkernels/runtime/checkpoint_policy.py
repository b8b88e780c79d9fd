"""The activation budget, and the checkpoint policy that a job derives from it."""

import os
import warnings
from bisect import bisect_left
from dataclasses import dataclass, field
from glob import glob

import torch
from torch import Tensor

from vlkernels.layout.limits import MAX_TOKENS
from vlkernels.layout.transfers import has_values
from vlkernels.memory.checkpoint_levels import (
    AUTO,
    OFF,
    CheckpointedLayers,
    PackBytes,
    default_budget,
    read_budget,
    size_text,
)
from vlkernels.memory.cpu import available_cpu_bytes
from vlkernels.memory.footprint import PackFootprint
from vlkernels.ops.attention.memo import Memo
from vlkernels.runtime.offload import pinned_cache

_warned: set[str] = set()  # the warnings that this process has given


@dataclass
class CheckpointPolicy:
    """Which layers a job checkpoints. Without `sizes` there is no budget, and the model's own checkpointing holds."""

    sizes: PackBytes | None = None
    level: int = 0  # higher levels keep less; `plan_job` raises it to the highest that any rank needs
    offload: bool = False
    first_layer: int = 0  # of this pipeline stage
    reruns_attention: bool = False  # also in a layer that is not checkpointed
    _memos: dict[int, Memo] = field(default_factory=dict)

    @property
    def choice(self) -> CheckpointedLayers | None:
        return CheckpointedLayers.at(self.level, len(self.sizes.layers), self.offload) if self.sizes else None

    def memo(self, layer: int) -> Memo | None:
        """Return the place where a layer keeps its attention's output for its second run, if it does keep it."""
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
    pinnable_bytes: float | None = None  # all the CPU memory that offloading could get; None without a GPU

    @classmethod
    def of(cls, setting: int | str | None, weight: Tensor, device: torch.device, packs: int = 1) -> "Budget | None":
        """Return the budget of each of `packs` that are alive at once, or None if it is off or cannot be measured."""
        setting = setting or environment_budget()
        on_gpu = device.type == "cuda" and has_values(weight)
        available, idle = available_cpu_bytes(), pinned_cache.idle_bytes() if on_gpu else 0
        # The ranks share half of what was available before any of them pinned a block. Idle blocks cost nothing.
        cpu_bytes = max(idle, (available / _ranks_on_this_node() + idle) / 2) / packs
        pinnable = available + idle if on_gpu else None
        if isinstance(setting, int):
            return cls(setting, cpu_bytes, True, pinnable)
        if setting == OFF or not has_values(weight):
            return None
        if not on_gpu:
            return cls(cpu_bytes, 0, False)
        return cls(default_budget(_free_bytes(device)) / packs, cpu_bytes, False, pinnable)

    def level_for(self, sizes: PackBytes, offload: bool = False, min_level: int = 0) -> int:
        """Choose the lowest level that fits. A given budget is met or refused; the default comes as near as it can."""
        level = sizes.first_level_within(self.device_bytes, offload, min_level)
        if not self.is_given:
            level = min(sizes.max_level if level is None else level, self._max_level(sizes))
        elif level is None:
            raise ValueError(
                f"activation_budget is {size_text(self.device_bytes)}, but this pack needs "
                f"{size_text(sizes.peak(sizes.max_level))} on each rank, with every checkpoint in CPU memory; give it "
                "that much, or use more context-parallel ranks, fewer frames or fewer samples in a call"
            )
        if self.pinnable_bytes is not None:
            _check_cpu_memory(sizes.offloaded(level, offload), self.pinnable_bytes)
            if (peak := sizes.peak(level, offload)) > self.device_bytes:
                _warn_over_budget(peak, self.device_bytes)
        return level

    def max_tokens(self, sizing: PackFootprint) -> int:
        """Return the most tokens that fit on this rank, at the highest level that CPU memory allows."""

        def overflows(tokens: int) -> bool:
            sizes = sizing.of(tokens, tokens)
            return sizes.peak(self._max_level(sizes)) > self.device_bytes

        return 1 + bisect_left(range(2, MAX_TOKENS), True, key=overflows)

    def _max_level(self, sizes: PackBytes) -> int:
        layers, size = len(sizes.layers), max((layer.input for layer in sizes.layers), default=0)
        return 2 * layers + min(layers, int(self.cpu_bytes // max(size, 1)))


def environment_budget() -> int | str:
    name = "VLKERNELS_ACTIVATION_BUDGET"
    return read_budget(os.environ.get(name, "").strip() or AUTO, name)


def is_given(setting: int | str | None) -> bool:
    """Tell whether the budget is a number of the user's, which no pack may exceed."""
    return isinstance(setting or environment_budget(), int)


def may_choose() -> bool:
    """Tell whether a job may choose its checkpoints. Inside the caller's, a second run might choose otherwise."""
    return torch.is_grad_enabled() and torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def _check_cpu_memory(offloaded: float, pinnable: float) -> None:
    """Refuse to offload more than there is room for, since the system would end the process without a word."""
    if offloaded > pinnable:
        raise ValueError(
            f"this pack would offload {size_text(offloaded)}, but only {size_text(pinnable)} of CPU memory is "
            "available; raise the container's memory limit or activation_budget, leave offload off, or use fewer frames"
        )


def _warn_over_budget(peak: float, budget: float) -> None:
    if "over budget" not in _warned:
        _warned.add("over budget")
        warnings.warn(
            f"vlkernels: a pack may need {size_text(peak)}, but the default activation budget is "
            f"{size_text(max(budget, 0))}. It runs all the same. If the GPU runs out of memory, use more "
            "context-parallel ranks or fewer frames, or let a colocated engine sleep.",
            stacklevel=2,
        )


def _free_bytes(device: torch.device) -> float:
    """Measure what PyTorch could allocate. A sleeping engine's memory is free, yet still reserved and allocated."""
    (free, total), allocated = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    usable = free + torch.cuda.memory_reserved(device) - allocated
    fraction = torch.cuda.get_per_process_memory_fraction(device)
    return usable if fraction >= 1 else min(usable, total * fraction - allocated)  # that limit goes by PyTorch's count


def _ranks_on_this_node() -> int:
    """Count the ranks that share CPU memory. Under Ray `LOCAL_WORLD_SIZE` is 1, but the device files show them all."""
    local, world = (int(os.environ.get(name) or 1) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE"))
    return max(local, min(world, len(glob("/dev/nvidia[0-9]*"))))

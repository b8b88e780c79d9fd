"""The activation checkpoint policy within a budget of bytes. The runtime and the planner both ask here.

Each level frees more memory than the one before, and costs more time. Level 0 checkpoints nothing. Of L layers, levels
1 to L checkpoint one more each but keep its attention's output (selective), the next L drop that output too (full), and
the last L offload the checkpoints to CPU memory. Early layers go first, as backward comes to them last.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from numbers import Real

from vlkernels.memory.quantities import size_in_bytes

AUTO, OFF = "auto", "off"
IN_TRANSIT = 2  # offloaded inputs that are on the device at once: one in use, and one on its way
# Left free by default: for the allocator's fragments, and for what NCCL and the libraries allocate outside it.
_MARGIN_SHARE, _MARGIN_BYTES = 0.15, 2 * 2**30
_MIN_BARE_NUMBER = 1024  # a smaller one was hardly meant as bytes


@dataclass(frozen=True)
class LayerBytes:
    """What one layer can keep for backward, for the tokens that a rank holds."""

    input: float  # all that a checkpoint keeps
    attention: float  # the output and the log-sum-exp
    uncheckpointed: float  # all that it saves without a checkpoint, its input included


@dataclass(frozen=True)
class PackBytes:
    layers: Sequence[LayerBytes]
    working: float  # the most at once beside what the layers keep, if all are checkpointed
    working_uncheckpointed: float  # the same if some are not

    @property
    def max_level(self) -> int:
        return 3 * len(self.layers)

    def peak(self, level: int, offload: bool = False) -> float:
        """Return the peak bytes. They never rise with the level, so the highest that any rank needs suits all."""
        choice = CheckpointedLayers.at(level, len(self.layers), offload)
        total = max(self.working, self.working_uncheckpointed if choice.recomputed < len(self.layers) else 0)
        for index, layer in enumerate(self.layers):
            if index >= choice.recomputed:
                total += max(layer.uncheckpointed, layer.input + layer.attention)
            else:
                total += layer.input * (not IN_TRANSIT <= index < choice.offloaded)
                total += layer.attention * (index >= choice.without_attention)
        return total

    def offloaded(self, level: int, offload: bool = False) -> float:
        """Return the bytes that wait in CPU memory."""
        return sum(
            layer.input for layer in self.layers[: CheckpointedLayers.at(level, len(self.layers), offload).offloaded]
        )

    def first_level_within(self, budget: float, offload: bool = False, start: int = 0) -> int | None:
        level = bisect_left(range(self.max_level + 1), True, start, key=lambda one: self.peak(one, offload) <= budget)
        return level if level <= self.max_level else None


@dataclass(frozen=True)
class CheckpointedLayers:
    """How many layers, counted from the first, a level treats in each way."""

    recomputed: int  # checkpointed
    without_attention: int  # of those, the ones that also run their attention again
    offloaded: int

    @classmethod
    def at(cls, level: int, layers: int, offload: bool = False) -> "CheckpointedLayers":
        """Count for a model of so many `layers`. With `offload`, every checkpoint goes to CPU memory."""
        recomputed, without_attention, offloaded = (min(max(level - n * layers, 0), layers) for n in range(3))
        return cls(recomputed, without_attention, recomputed if offload else offloaded)


def default_budget(free_bytes: float) -> float:
    return free_bytes * (1 - _MARGIN_SHARE) - _MARGIN_BYTES


def read_budget(value: object, name: str = "activation_budget") -> int | str:
    """Return a user's budget as bytes, AUTO or OFF."""
    if isinstance(value, str) and value.strip().lower() in (AUTO, OFF):
        return value.strip().lower()
    expected = f"{name} must be a number of bytes, a size such as '36GiB', 'auto' or 'off'"
    if isinstance(value, bool) or not isinstance(value, str | Real):
        raise TypeError(f"{expected}, got {value!r}")
    size = size_in_bytes(value, bare_unit=1) if isinstance(value, str) else float(value)
    if size is None or not isfinite(size) or size <= 0:
        raise ValueError(f"{expected}, got {value!r}")
    if size < _MIN_BARE_NUMBER:
        raise ValueError(f"{name} is in bytes, and no pack fits in {size:g}; for gibibytes write '{size:g}GiB'")
    return int(size)


def size_text(size: float) -> str:
    """Write bytes rounded up, in a form that `read_budget` takes."""
    unit, scale = ("GiB", 2**30) if size >= 2**30 else ("MiB", 2**20) if size >= 2**20 else ("KiB", 2**10)
    return f"{-(-10 * size // scale) / 10:.1f}{unit}"

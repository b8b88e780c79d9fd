"""What the API and the trainers ask of a model, whichever library runs it. `selection.backend_of` finds it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from vlkernels.distributed.communicator import Communicator
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import Clip
from vlkernels.packing.encoded import Features
from vlkernels.packing.pack import Pack, padded
from vlkernels.packing.sample import PackedSamples
from vlkernels.packing.wave import PackedWave
from vlkernels.runtime.job import Job, Request


@dataclass(frozen=True, order=True)
class LengthLimit:
    """The longest sequence on which a model is plainly causal, and what changes beyond it."""

    tokens: int
    cause: str

    def reason(self, longest: int) -> str | None:
        """Say why a sequence of this length cannot run on a pack, or return None if it can."""
        if longest <= self.tokens:
            return None
        return f"a sequence has {longest:,} tokens, and past {self.tokens:,} {self.cause}"


@dataclass(frozen=True)
class LogprobOptions:
    """A call's options as they were given. They are checked in `request`, where an error reaches all ranks."""

    temperature: float = 1.0
    entropy: bool = False
    aux_loss: bool = False

    def request(self, packed: PackedSamples | PackedWave, multiple: int = 1) -> Request:
        given = self.temperature
        if not isinstance(given, Real) or not 0 < float(given) < math.inf:
            raise ValueError(f"temperature must be a positive number, got {given!r}; use 1.0 for greedy rollouts")
        pack = padded(packed.pack, multiple)
        return Request(pack, packed.predictors, packed.targets, float(given), self.entropy, self.aux_loss)


class PackOutput(NamedTuple):
    """What the model's call returned for a job."""

    values: Tensor  # `Job.score`'s result or, before the last pipeline stage, the hidden states
    router_logits: Sequence[Tensor] = ()  # for each layer, if `aux_loss` was asked for
    aux_loss: Tensor | None = None


class ModelBackend(Protocol):
    """A model, as the trainer holds it. `model(vlk_job=backend.plan(...))` runs a pack on it."""

    model: nn.Module
    cp_size: int
    ranks: int  # that run one pack together: TP x CP
    stages: int  # of the pipeline
    is_last_stage: bool
    tower: nn.Module | None  # None for a text model, and on a stage without it
    has_balance_loss: bool  # whether the model adds a MoE's load-balancing loss to the backward pass by itself

    @property
    def architecture(self) -> Architecture: ...

    @property
    def runs_in_step(self) -> bool:
        """Whether data-parallel ranks wait for each other in every layer, for FSDP's weights or for experts."""

    def warn(self, message: str) -> None: ...

    def plan(self, pack: Callable[[], PackedSamples], options: LogprobOptions) -> Job:
        """Plan the job for a pack's log-probs, on all its ranks. If `pack` raises on one, this raises on all."""

    def read_output(self, output: Any) -> PackOutput:
        """Take apart what the model returned for such a job."""

    def encode(self, pack: Callable[[], Pack]) -> tuple[Job, dict[Clip, Features]]:
        """Plan a job likewise and run only the tower. Return the job, and this rank's part of each clip's features."""

    def max_tokens(self) -> int | None:
        """Return the most tokens of a pack within this rank's activation budget, or None if there is no budget."""

    def has_given_budget(self) -> bool:
        """Tell whether that budget is a number of the user's, which no pack may exceed."""

    def length_limit(self) -> LengthLimit | None:
        """Return the longest sequence that a pack reproduces, if there is a limit."""

    def pack_groups(self) -> list[Communicator]:
        """Return the groups for `check_ranks` that connect all ranks and stages of one pack."""

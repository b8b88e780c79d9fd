"""What the tuned path and the generic path both provide."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from vlkernels.backends.protocol import LengthLimit
from vlkernels.backends.transformers.replacement import PatchSettings, Replacement
from vlkernels.backends.transformers.step import DecodeStep
from vlkernels.layout.spans import Ints
from vlkernels.memory.footprint import PackFootprint
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import Clip
from vlkernels.packing.encoded import Features
from vlkernels.runtime.job import Job

Seam = tuple[nn.Module, Callable[..., object]]  # a module, and the function that replaces its forward


class PackForward(Protocol):
    """One job's steps on the model's modules. They take the job as an argument, so that no cycle keeps it alive."""

    may_narrow: bool  # whether the last layer may compute only the tokens whose hidden states are read

    def reserve(self, new_tokens: int) -> None:
        """Raise unless every sequence may grow by so many tokens. Call it while planning, so that all ranks hear."""

    def connect(self, model: nn.Module) -> None:
        """Make the collective calls that are left once all ranks have planned their jobs."""

    def encode(self, lm: PreTrainedModel, job: Job) -> dict[Clip, Features]:
        """Run the vision tower alone, and return this rank's part of each clip's features."""

    def hidden_states(self, lm: PreTrainedModel, job: Job) -> tuple[Tensor, ...]:
        """Return the selected tokens' final hidden states, [tokens, width], and then any router logits wanted."""

    def next_positions(self, job: Job, rows: Ints) -> Tensor:
        """Return the positions, [axes, len(rows)], of tokens that would follow these ones of the pack."""


class Parts(Protocol):
    """The modules of a language model, and what its path can do with them. It is cheap, and built for each call."""

    config: PreTrainedConfig  # the decoder's
    decoder: PreTrainedModel
    tower: Any  # the module for images and videos, or None
    has_chunked_tower: bool  # whether the runtime spreads its frames over the ranks, and knows what it saves

    @property
    def architecture(self) -> Architecture: ...

    @property
    def embedding(self) -> nn.Embedding: ...

    @property
    def layers(self) -> list[Any]:
        """The decoder's layers, inside any wrapper for checkpointing or compilation."""

    @property
    def head(self) -> nn.Module:
        """The module, or a list of them, that turns hidden states into logits."""

    @property
    def checkpoint_wrappers(self) -> int:
        """How many of PyTorch's checkpoint wrappers a layer has. They cannot be switched off for a call."""

    def check_structure(self) -> None:
        """Refuse a model that cannot be patched, without running it."""

    def note_patch(self, settings: PatchSettings, forward: Replacement | None) -> None:
        """Record a call of `patch`. `forward` is the language model's new one, or None if it was patched before."""

    def check_on_first_use(self, model: nn.Module) -> None:
        """Make any check that runs the model, unless it has been made since the last `patch`."""

    def unsupported_setup(self) -> str | None:
        """Name a setting or a change of the modules that a pack cannot reproduce now."""

    def has_balance_loss(self) -> bool:
        """Tell whether the model is a mixture of experts, and raise if its load-balancing loss is not the usual one."""

    def length_limit(self) -> LengthLimit | None:
        """Return the longest sequence that a pack reproduces, if there is a limit."""

    def sizing(
        self, common: PackFootprint, settings: PatchSettings, dtype: torch.dtype, has_kernels: bool, router_logits: bool
    ) -> PackFootprint:
        """Add the sizes of the layers and the tower to those that do not depend on the path."""

    def forward_for(self, job: Job, settings: PatchSettings) -> PackForward: ...

    def step(self, step: DecodeStep) -> Tensor:
        """Return the final hidden states of a decoding step, [sequences, width]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Take [tokens, width] to [tokens, vocabulary]."""

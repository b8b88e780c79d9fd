"""What the drivers' scoring calls have in common: from their arguments to a request, and from scores to answers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.pack import Pack, padded
from vlkernels.packing.sample import pack_samples
from vlkernels.runtime.inputs import Warn, checked_temperature, pack_completions
from vlkernels.runtime.job import Request
from vlkernels.runtime.trajectories import read_trajectories

# From the model's architecture, the least rows of a pack and a way to warn, to the pack, predictors and targets.
Packer = Callable[[Architecture, int, Warn], tuple[Pack, Ints, Ints]]


def completion_packer(prompts: Any, completions: Any) -> Packer:
    return lambda architecture, ranks, warn: pack_completions(prompts, completions, architecture, ranks, warn)


def trajectory_packer(trajectories: Any, loss_masks: Any) -> Packer:
    def pack(architecture: Architecture, ranks: int, _: Warn) -> tuple[Pack, Ints, Ints]:
        samples = read_trajectories(trajectories, loss_masks, architecture)
        packed = pack_samples(samples, architecture, ranks, noun="trajectory")
        return packed.pack, packed.predictors, packed.targets

    return pack


class Scoring:
    """One call's arguments. They are read in `request`, so that the ranks can agree on an error in them."""

    def __init__(self, packer: Packer, temperature: Any = 1.0, entropy: bool = False, aux_loss: bool = False) -> None:
        self._packer, self._temperature, self._entropy, self.aux_loss = packer, temperature, entropy, aux_loss

    def request(self, architecture: Architecture, ranks: int, warn: Warn, row_multiple: int = 1) -> Request:
        temperature = checked_temperature(self._temperature)
        pack, predictors, targets = self._packer(architecture, ranks, warn)
        return Request(padded(pack, row_multiple), predictors, targets, temperature, self._entropy, self.aux_loss)


def answers(scores: Tensor, *others: Tensor) -> Tensor | tuple[Tensor, ...]:
    """The log-probs in `Job.score`'s result, alone or in a tuple with its entropies and `others`."""
    # Copies, because autograd forbids editing one of several views in place.
    parts = *(part.to(torch.float32, copy=True) for part in scores.unbind(-1)), *others
    return parts[0] if len(parts) == 1 else parts

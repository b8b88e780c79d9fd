"""Joining a trainer's micro-batches into packs in which the completions of a prompt share it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from vlkernels.distributed.parallelism import Parallelism
from vlkernels.integrations.megatron.runner import Runner
from vlkernels.packing.pack import NO_ROW
from vlkernels.packing.sample import Sample, pack_samples
from vlkernels.runtime.job import Request

_LOW_PRECISION_ROWS = 128  # the most that an FP8 or FP4 recipe needs a product's rows to divide by


def pack_bounds(samples: int, per_step: int, group: int, micro_batch: int, most: int | None) -> list[range]:
    """The samples of each pack: whole micro-batches of one step, cut where a prompt's group ends.

    Only the arguments decide, never the data, so all data-parallel ranks run equally many packs. Expert
    parallelism and the loss's collectives need that.
    """
    cuts = [0]
    for place in range(micro_batch, samples + 1, micro_batch):
        full = most is not None and place + micro_batch - cuts[-1] > most
        if full or place % per_step == 0 or place % group == 0 or place == samples:
            cuts.append(place)
    return [range(*bounds) for bounds in pairwise(cuts)]


def row_multiple(config: Any, parallelism: Parallelism) -> int:
    """Of a pack's length."""
    return parallelism.size * _LOW_PRECISION_ROWS if config.fp8 or config.fp4 else parallelism.row_multiple


def loss_mask(samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
    """[samples, longest] whether each token is scored, from a sample's first such to its last; and those lengths."""
    spans = [np.bincount(sample.scored - sample.scored[:1].sum(), minlength=1) > 0 for sample in samples]
    lengths = np.array([len(span) for span in spans])
    return np.stack([np.pad(span, (0, lengths.max() - len(span))) for span in spans]), lengths


class MicroBatchPack:
    """The samples in `bounds` as one pack, whose scores are laid out as their `loss_mask`. All stages build it."""

    def __init__(self, samples: Sequence[Sample], bounds: range, micro_batch: int, runner: Runner) -> None:
        self.bounds, self._runner, parallelism = bounds, runner, runner.parallelism
        samples, multiple = samples[bounds.start : bounds.stop], row_multiple(runner.gpt.config, parallelism)
        packed, (mask, _) = pack_samples(samples, runner.architecture, parallelism.size, multiple), loss_mask(samples)
        self.pack, asked = packed.pack, packed.predictors != NO_ROW
        self._predictors, self._targets = np.full(mask.shape, NO_ROW), np.zeros(mask.shape, dtype=np.int64)
        self._predictors[mask], self._targets[mask] = packed.predictors[asked], packed.targets[asked]
        starts = range(0, len(samples), micro_batch)
        rows = (np.concatenate(packed.rows[start : start + micro_batch]) for start in starts)
        self._uses = np.stack([np.bincount(part, minlength=self.pack.mask.tokens) for part in rows])

    def inputs(self, temperature: float = 1.0, entropy: bool = False, weight: float = 1.0) -> dict[str, Any]:
        """The keywords for one call of the model, or of a reference that is built like it. `weight` is `Balance`'s."""
        job = self._runner.plan(lambda: Request(self.pack, self._predictors, self._targets, temperature, entropy))
        return {"vlk_job": job, "vlk_uses": self._uses, "vlk_weight": weight}

    def part(self, scores: Tensor | None, first_sample: int, mask: Tensor, column: int = 0) -> Tensor | None:
        """One micro-batch's log-probs, or in column 1 its entropies. Only the last pipeline stage has scores."""
        first = first_sample - self.bounds.start
        return None if scores is None else scores[first : first + len(mask), : mask.shape[1], column]

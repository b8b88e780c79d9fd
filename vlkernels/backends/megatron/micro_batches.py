"""The sizes of packs and micro-batches under Megatron. `training/` cuts and runs the packs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from vlkernels.distributed.parallelism import Parallelism
from vlkernels.packing.sample import Sample

_LOW_PRECISION_ROWS = 128  # the most that an FP8 or FP4 recipe needs a product's rows to divide by


def pack_bounds(samples: int, per_step: int, group: int, micro_batch: int, most: int | None) -> list[range]:
    """The samples of each pack, for groups of one size in order, where the activation budget cuts none shorter.

    They are whole micro-batches of one step, cut where a prompt's group ends. It needs no data, so it can be asked
    before a run.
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

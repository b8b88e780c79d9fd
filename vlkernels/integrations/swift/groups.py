"""Joining ms-swift's micro-batches into packs in which the completions of a prompt share it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from vlkernels.families import architecture_of
from vlkernels.integrations.swift.samples import Sample
from vlkernels.layout.spans import offsets_of
from vlkernels.packing.clips import ClipSet
from vlkernels.packing.pack import NO_ROW, pack_sequences, padded
from vlkernels.packing.tokens import Sequences, describe_tokens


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


def scored_span(sample: Sample) -> np.ndarray:
    """Whether the loss covers each token, from the first that it covers to the last."""
    first = sample.scored[0] if len(sample.scored) else 0
    return np.bincount(sample.scored - first, minlength=1) > 0


class Group:
    """Some micro-batches as one pack, on the host. Every rank that holds a part of the model builds the same."""

    def __init__(
        self, micro_batches: Sequence[Sequence[Sample]], hf_config: Any, least_rows: int, multiple: int
    ) -> None:
        samples = [sample for micro_batch in micro_batches for sample in micro_batch]
        architecture = architecture_of(hf_config)
        clips, vocabulary = ClipSet(architecture.geometry), architecture.vocabulary
        sequences = [describe_tokens(_sequence(sample), vocabulary, clips) for sample in samples]
        pack, rows = pack_sequences(sequences, clips, least_rows)
        self.pack = padded(pack, multiple)

        starts = offsets_of(np.array([len(sample.ids) for sample in samples]))
        width = max(len(scored_span(sample)) for sample in samples)
        self.predictors = np.full((len(samples), width), NO_ROW)  # the pack row that predicts each scored token
        self.targets = np.zeros_like(self.predictors)
        for line, sample in enumerate(samples):
            columns = np.flatnonzero(scored_span(sample))
            self.predictors[line, columns] = rows[starts[line] + sample.scored - 1]
            self.targets[line, columns] = sample.ids[sample.scored]
        ends = starts[np.cumsum([len(micro_batch) for micro_batch in micro_batches])]
        self.micro_batch_rows = np.split(rows, ends[:-1])  # the pack row of each token of each micro-batch


def _sequence(sample: Sample) -> Sequences:
    starts = np.arange(len(sample.ids)) == 0
    return Sequences("a sample", sample.ids, starts, sample.types, sample.images, sample.videos)

"""A wave: a pack of continuations alone, whose prompts have run before."""

from collections.abc import Sequence

import numpy as np

from vlkernels.layout.mask import Mask
from vlkernels.layout.spans import Ints, offsets_of
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import ClipSet
from vlkernels.packing.pack import NO_ROW, Pack
from vlkernels.packing.sample import Sample
from vlkernels.packing.tokens import POSITION, text_tokens


def scores_only_its_continuation(sample: Sample) -> bool:
    """Tell whether a wave can give all of the sample's log-probs."""
    return not len(sample.scored) or sample.scored[0] >= len(sample.prompt.ids)


class PackedWave:
    """Each continuation is one segment. They lie in the order of their prompts' numbers.

    Args:
        prompts: for each sample, the number of its prompt.
        min_tokens: the number of ranks that share the pack. A shorter one ends with a spare segment.

    Attributes:
        predictors, targets: as for `PackedSamples`, but with NO_ROW where the prompt's last token is the predictor.
        first_tokens: [samples] the continuation's first token if that is scored, and otherwise NO_ROW.
        segment_prompts: [segments] the prompt that each continues, or NO_ROW for the spare one.
    """

    def __init__(self, samples: Sequence[Sample], prompts: Ints, architecture: Architecture, min_tokens: int) -> None:
        order = [index for index in np.argsort(prompts, kind="stable").tolist() if len(samples[index].continuation)]
        segments = [_tokens_of(samples[index], f"completion {index}", architecture) for index in order]
        self.prompts, self.segment_prompts = prompts, prompts[order]
        if (spare := min_tokens - sum(map(len, segments))) > 0:
            segments.append(text_tokens(np.zeros(spare, dtype=np.int64), 0))
            self.segment_prompts = np.append(self.segment_prompts, NO_ROW)
        self.lengths = np.array([len(segment) for segment in segments], dtype=np.int64)
        uses = (self.segment_prompts != NO_ROW).astype(np.int64).repeat(self.lengths)
        mask = Mask.causal(self.lengths.tolist())
        self.pack = Pack(np.concatenate(segments), mask, ClipSet(architecture.geometry), uses)

        self.predictors = np.full((len(samples), max((len(sample.scored) for sample in samples), default=0)), NO_ROW)
        self.targets, self.first_tokens = np.zeros_like(self.predictors), np.full(len(samples), NO_ROW)
        for index, start in zip(order, offsets_of(self.lengths), strict=False):
            sample = samples[index]
            assert scores_only_its_continuation(sample)
            scored = sample.scored - len(sample.prompt.ids)
            self.predictors[index, : len(scored)] = np.where(scored > 0, start + scored - 1, NO_ROW)
            self.targets[index, : len(scored)] = sample.continuation[scored]
            if 0 in scored[:1]:
                self.first_tokens[index] = sample.continuation[0]


def _tokens_of(sample: Sample, name: str, architecture: Architecture) -> Ints:
    architecture.vocabulary.check(sample.continuation, name)
    last = sample.prompt.describe(name, architecture).tokens[-1]
    tokens = text_tokens(sample.continuation, last[POSITION].max() + 1)
    if sample.positions is not None:
        tokens[:, POSITION] = sample.positions
    return tokens

"""A sample, and packing some of them so that each distinct prefix and each distinct clip is there once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vlkernels.layout.spans import Ints, offsets_of
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import Clip, ClipSet
from vlkernels.packing.media_prompts import describe_generic
from vlkernels.packing.pack import NO_ROW, Pack, pack_sequences, padded
from vlkernels.packing.placeholders import Sequences, refuse_vision_spans
from vlkernels.packing.tokens import FEATURE, POSITION, TEXT, describe_tokens


@dataclass(frozen=True)
class Sample:
    """A prompt with a completion, or a whole trajectory, without padding."""

    ids: Ints
    types: Ints | None  # the processor's mm_token_type_ids: 1 on image placeholders, 2 on video ones
    scored: Ints  # the places of the tokens whose log-probs are wanted, ascending
    images: Sequence[Clip] = ()  # for a generic model, the one `MediaPrompt` with all its media
    videos: Sequence[Clip] = ()
    positions: Ints | None = None  # [tokens, 3], in place of those that the ids and grids give


@dataclass(frozen=True)
class PackedSamples:
    pack: Pack
    rows: list[Ints]  # per sample, the pack row of each of its tokens
    predictors: Ints  # [samples, most scored] the row that predicts each scored token, and then NO_ROW
    targets: Ints  # the ids of those tokens


def pack_samples(
    samples: Sequence[Sample], architecture: Architecture, least_rows: int = 1, multiple: int = 1, noun: str = "sample"
) -> PackedSamples:
    """`least_rows` and `multiple` are a `Parallelism`'s `size` and `row_multiple`. Errors call a sample `noun`."""
    clips = ClipSet(architecture.geometry)
    sequences = [sample_tokens(one, f"{noun} {index}", architecture, clips) for index, one in enumerate(samples)]
    pack, all_rows = pack_sequences(sequences, clips, least_rows)
    rows = np.split(all_rows, offsets_of(np.array([len(tokens) for tokens in sequences], dtype=np.int64))[1:])[:-1]
    predictors = np.full((len(samples), max((len(sample.scored) for sample in samples), default=0)), NO_ROW)
    targets = np.zeros_like(predictors)
    for line, sample in enumerate(samples):
        predictors[line, : len(sample.scored)] = rows[line][sample.scored - 1]
        targets[line, : len(sample.scored)] = sample.ids[sample.scored]
    return PackedSamples(padded(pack, multiple), rows, predictors, targets)


def sample_tokens(sample: Sample, name: str, architecture: Architecture, clips: ClipSet) -> Ints:
    """As `describe_tokens`."""
    if not len(sample.ids):
        raise ValueError(f"{name} has no tokens; leave it out")
    places, vocabulary = np.arange(len(sample.ids)), architecture.vocabulary
    if architecture.is_generic:
        tokens = describe_generic(name, sample.ids, sample.images, sample.positions, vocabulary, clips)
    else:
        sequences = Sequences(name, sample.ids, places == 0, sample.types, sample.images, sample.videos)
        tokens = describe_tokens(sequences, vocabulary, clips)
        if sample.positions is not None:
            tokens[:, POSITION] = sample.positions
    if len(sample.scored):  # or it has no gradient, as when a trainer masks a whole completion
        is_given = (tokens[:, FEATURE] == TEXT) & (places < sample.scored[-1])
        is_given[sample.scored] = False
        refuse_vision_spans(sample.ids, is_given, vocabulary, name, shortest=1)
    if 0 in sample.scored[:1]:
        raise ValueError(
            f"{name} scores the first of its {len(tokens)} tokens, which nothing predicts; "
            "mark the tokens to score, and not the places that predict them"
        )
    if len(wrong := sample.scored[tokens[sample.scored, FEATURE] != TEXT]):
        raise ValueError(
            f"{name} scores {len(wrong)} placeholders of its images or videos, the first at token {wrong[0]} of "
            f"{len(tokens)}; mark only what the policy sampled, counting in the ids as the processor expanded them"
        )
    return tokens

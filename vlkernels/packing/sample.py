"""A sample, and the one function that packs samples, with each distinct prefix and each distinct clip once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from vlkernels.layout.mask import Mask
from vlkernels.layout.spans import Ints, enumerate_runs, offsets_of
from vlkernels.packing.architecture import Architecture, Vocabulary
from vlkernels.packing.clips import Clip, ClipSet
from vlkernels.packing.pack import NO_ROW, Pack, padded
from vlkernels.packing.placeholders import refuse_vision_spans
from vlkernels.packing.prefix_tree import TokenSequence, share_prefixes
from vlkernels.packing.prompt import Prompt
from vlkernels.packing.tokens import FEATURE, POSITION, TEXT, text_tokens


def _nothing() -> Ints:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class Sample:
    """One sequence without padding: a prompt, which is one object for a whole group, and the text after it."""

    prompt: Prompt
    continuation: Ints = field(default_factory=_nothing)  # ids
    scored: Ints = field(default_factory=_nothing)  # ascending indexes of the tokens whose log-probs are wanted
    positions: Ints | None = None  # the continuation's, [tokens, 3], unless they count on from the prompt's

    @classmethod
    def of_completion(cls, prompt: Prompt, ids: Ints) -> "Sample":
        """Make the sample that scores every token after its prompt."""
        return cls(prompt, ids, len(prompt.ids) + np.arange(len(ids)))

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.continuation)

    @property
    def ids(self) -> Ints:
        return np.concatenate([self.prompt.ids, self.continuation])

    @property
    def images(self) -> Sequence[Clip]:
        return self.prompt.images

    @property
    def videos(self) -> Sequence[Clip]:
        return self.prompt.videos


class PackedSamples:
    """A pack, and where each sample's tokens are in it.

    Attributes:
        predictors: [samples, most scored tokens] the pack's token that predicts each scored one, and then NO_ROW.
        targets: the ids of the scored tokens, in the same shape.
    """

    def __init__(self, pack: Pack, samples: Sequence[Sample], paths: Sequence[list[int]]) -> None:
        self.pack, self._segments = pack, [pack.segments[path] for path in paths]
        self.predictors = np.full((len(samples), max((len(sample.scored) for sample in samples), default=0)), NO_ROW)
        self.targets = np.zeros_like(self.predictors)
        for line, (sample, segments) in enumerate(zip(samples, self._segments, strict=True)):
            offsets, before = offsets_of(segments[:, 1] - segments[:, 0]), sample.scored - 1
            segment = np.searchsorted(offsets, before, side="right") - 1
            self.predictors[line, : len(before)] = segments[segment, 0] + before - offsets[segment]
            self.targets[line, : len(before)] = sample.ids[sample.scored]

    @cached_property
    def rows(self) -> list[Ints]:
        """For each sample, the index in the pack of each of its tokens."""
        runs = (enumerate_runs(segments[:, 1] - segments[:, 0]) for segments in self._segments)
        return [segments[run, 0] + within for segments, (run, within) in zip(self._segments, runs, strict=True)]


def pack_samples(
    samples: Sequence[Sample], architecture: Architecture, min_tokens: int = 1, multiple: int = 1, noun: str = "sample"
) -> PackedSamples:
    """Pack the samples. The pack depends on their tokens alone, and not on where each one's prompt ends.

    Args:
        min_tokens: the number of ranks that share the pack, a `Parallelism`'s `size`.
        multiple: of the pack's length, a `Parallelism`'s `token_multiple`.
        noun: what an error calls a sample.
    """
    clips = ClipSet(architecture.geometry)
    sequences = token_sequences(samples, architecture, clips, noun)
    tree = share_prefixes(sequences)
    if tree.tokens < min_tokens:
        # A model's modules, experts above all, do not run on no tokens. So a pack with fewer than there are ranks gets
        # one more sequence, which nothing sees and nothing counts. Its positions keep it from being shared.
        spare = text_tokens(np.zeros(min_tokens, dtype=np.int64), -min_tokens)
        tree = share_prefixes([*sequences, TokenSequence(spare, spare[:0])])
    lengths, paths = [len(segment) for segment in tree.segments], tree.paths[: len(samples)]
    uses = np.bincount([segment for path in paths for segment in path], minlength=len(lengths))
    pack = Pack(np.concatenate(tree.segments), Mask(lengths, tree.reaches, causal=True), clips, uses.repeat(lengths))
    return PackedSamples(padded(pack, multiple), samples, paths)


def token_sequences(
    samples: Sequence[Sample], architecture: Architecture, clips: ClipSet, noun: str
) -> list[TokenSequence]:
    """Check the samples, add their clips to `clips`, and return their tokens, with each prompt's in one array."""
    heads: dict[Prompt, Ints] = {}
    strays: dict[Prompt, Ints] = {}  # the indexes of placeholders that take no feature
    sequences, vocabulary = [], architecture.vocabulary
    for index, sample in enumerate(samples):
        name, prompt = f"{noun} {index}", sample.prompt
        if not len(prompt.ids):
            raise ValueError(f"{name} has no tokens; leave it out")
        if prompt not in heads:
            heads[prompt] = prompt.describe(name, architecture).renumbered(clips)
            is_placeholder = (prompt.ids == vocabulary.image) | (prompt.ids == vocabulary.video)
            strays[prompt] = np.flatnonzero(is_placeholder & (heads[prompt][:, FEATURE] == TEXT))
        _check_scored(sample, heads[prompt], strays[prompt], name, vocabulary)
        vocabulary.check(sample.continuation, name)
        tail = text_tokens(sample.continuation, heads[prompt][-1, POSITION].max() + 1)
        if sample.positions is not None:
            tail[:, POSITION] = sample.positions
        sequences.append(TokenSequence(heads[prompt], tail))
    for clip in (clip for prompt in heads for clip in prompt.masked_clips):
        clips.add(clip)
    return sequences


def _check_scored(sample: Sample, prompt_tokens: Ints, strays: Ints, name: str, vocabulary: Vocabulary) -> None:
    if not len(sample.scored):  # it has no gradient, as when a trainer masks a whole completion
        return
    prompt, in_prompt = sample.prompt, sample.scored[sample.scored < len(prompt_tokens)]
    if len(strays):  # suspect are those that a scored token sees, and that the policy did not sample
        is_suspect = np.zeros(len(prompt_tokens), dtype=bool)
        is_suspect[strays[strays < sample.scored[-1]]] = True
        is_suspect[in_prompt] = False
        refuse_vision_spans(prompt.ids, is_suspect, vocabulary, name, prompt.shortest_span)
    if sample.scored[0] == 0:
        raise ValueError(
            f"{name} scores the first of its {sample.length} tokens, which nothing predicts; "
            "mark the tokens to score, and not the places that predict them"
        )
    if len(wrong := in_prompt[prompt_tokens[in_prompt, FEATURE] != TEXT]):
        raise ValueError(
            f"{name} scores {len(wrong)} placeholders of its images or videos, the first at token {wrong[0]} of "
            f"{sample.length}; mark only what the policy sampled, counting in the ids as the processor expanded them"
        )

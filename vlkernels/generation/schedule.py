"""Which prompts are prefilled together, and which context-parallel rank decodes which samples."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.prompt import Prompt
from vlkernels.packing.reading import read_prompts
from vlkernels.packing.sample import PackedSamples, Sample, pack_samples

_SHORT_PACK = 8192  # up to so many tokens, unrelated prompts share a prefill, as a pass over fewer leaves a GPU idle


@dataclass(frozen=True)
class _Step:
    """A prompt in the depth-first order of the prompts' prefix tree."""

    prompt: int
    shared: int  # tokens that it has in common with the prompt before it
    own: int  # its other tokens

    @property
    def is_related(self) -> bool:
        """Whether it is mostly the prompt before it, as another question on the same video is."""
        return self.shared >= self.own


class Schedule:
    """Every rank computes the same one. `ranks` is the size of the context-parallel group."""

    def __init__(self, prompts: Sequence[Prompt], architecture: Architecture, ranks: int) -> None:
        self._samples, self._ranks = [Sample(prompt) for prompt in prompts], ranks
        self._pack = partial(pack_samples, architecture=architecture, min_tokens=ranks, noun="prompt")
        self._steps = _depth_first(self._pack(self._samples).rows)

    def passes(self) -> list[tuple[list[int], PackedSamples]]:
        """Return the prompts of each pass, in the order of its pack, and that pack."""
        return [(one, self._pack([self._samples[prompt] for prompt in one])) for one in _prefills(self._steps)]

    def ranks_of_samples(self, samples: Sequence[int], new_tokens: Sequence[int]) -> list[Ints]:
        """Return for each prompt the rank that decodes each of its `samples`, which may grow by its `new_tokens`."""
        return _ranks_of_samples(self._steps, samples, new_tokens, self._ranks)


def idle_pack(architecture: Architecture, ranks: int) -> PackedSamples:
    """Make a pack of one token, for a rank that FSDP keeps in step with ranks that have more prompts."""
    (prompt,) = read_prompts([{"input_ids": [0]}], architecture, warnings.warn)
    return pack_samples([Sample(prompt)], architecture, ranks)


def _depth_first(tokens: Sequence[Ints]) -> list[_Step]:
    steps, before = [], np.empty(0, dtype=np.int64)
    for prompt in sorted(range(len(tokens)), key=lambda prompt: tokens[prompt][-1]):
        places = tokens[prompt]
        shared = int((places[: len(before)] == before[: len(places)]).sum())
        steps.append(_Step(prompt, shared, len(places) - shared))
        before = places
    return steps


def _prefills(steps: Sequence[_Step]) -> list[list[int]]:
    """Related prompts stay together until the pack is twice as long as one, which bounds the memory of a pass."""
    prefills: list[list[int]] = []
    size = 0
    for step in steps:
        length = step.shared + step.own
        if prefills and size + step.own <= _SHORT_PACK + 2 * length * step.is_related:
            prefills[-1].append(step.prompt)
            size += step.own
        else:
            prefills.append([step.prompt])
            size = length
    return prefills


def _ranks_of_samples(
    steps: Sequence[_Step], samples: Sequence[int], new_tokens: Sequence[int], ranks: int
) -> list[Ints]:
    """Give each run of related prompts to the rank with the fewest cached tokens, which then alone reads its start.

    A run with several ranks' share of the samples is split among so many.
    """
    runs: list[list[_Step]] = []
    for step in steps:
        if not step.is_related:
            runs.append([])
        runs[-1].append(step)

    assigned = [np.zeros(count, dtype=np.int64) for count in samples]
    cached_tokens, total = np.zeros(ranks, dtype=np.int64), sum(samples)
    for run in runs:
        members = [(step.prompt, sample) for step in run for sample in range(samples[step.prompt])]
        parts = min(len(members), max(1, len(members) * ranks // total))
        prompt_tokens = run[0].shared + sum(step.own for step in run)
        for part in np.array_split(np.array(members), parts):
            rank = cached_tokens.argmin()
            cached_tokens[rank] += prompt_tokens + sum(new_tokens[prompt] for prompt, _ in part)
            for prompt, sample in part:
                assigned[prompt][sample] = rank
    return assigned

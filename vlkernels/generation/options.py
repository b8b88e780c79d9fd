"""The options of `sample_groups`: as the caller gave them, and checked."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.limits import whole_number
from vlkernels.packing.clips import read_integers
from vlkernels.packing.placeholders import Vocabulary


@dataclass(frozen=True)
class SamplingOptions:
    """The keywords of `vlkernels.sample_groups`, not yet checked."""

    n: int | Sequence[int]
    max_new_tokens: int | Sequence[int]
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float | None
    repetition_penalty: float
    stop_tokens: int | Iterable[int] | None
    seed: int | Sequence[int] | None
    cuda_graph: bool
    max_sequences: int
    memory_budget: int | str


@dataclass(frozen=True)
class GroupOptions:
    """What may differ from prompt to prompt."""

    samples: int
    max_new_tokens: int
    seed: tuple[int, int]

    def generator(self, sample: int, device: torch.device) -> torch.Generator:
        """Each sample has random numbers of its own, so that neither its batch nor its rank changes them."""
        (seed,) = np.random.SeedSequence(self.seed[0], spawn_key=(self.seed[1], sample)).generate_state(1, np.uint64)
        return torch.Generator(device).manual_seed(int(seed))


def read_groups(options: SamplingOptions, prompts: int, device: torch.device) -> list[GroupOptions]:
    """A prompt with a seed of its own gets the samples that `sample_group` would give it with that seed."""
    samples = _for_each_prompt(options.n, "n", prompts, least=1)
    new_tokens = _for_each_prompt(options.max_new_tokens, "max_new_tokens", prompts, least=1)
    seed = int(torch.randint(2**63 - 1, (), device=device)) if options.seed is None else options.seed
    seeds = _for_each_prompt(seed, "seed", prompts, least=0, most=2**64 - 1)
    streams = [0] * prompts if _is_list(seed) else range(prompts)
    return list(map(GroupOptions, samples, new_tokens, zip(seeds, streams, strict=True)))


def read_stop_tokens(given: object, default: int | Sequence[int] | None, vocabulary: Vocabulary) -> frozenset[int]:
    """`default` is the generation config's `eos_token_id`."""
    if given is None:
        return frozenset([] if default is None else [default] if isinstance(default, int) else default)
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, Tensor) else given
    tokens = read_integers(listed, "stop_tokens").ravel()
    vocabulary.check(tokens, "stop_tokens")
    return frozenset(tokens.tolist())


def real_number(value: object, name: str, expected: str, least: float, most: float = math.inf) -> float:
    """Return a finite number from `least` to `most`."""
    if not isinstance(value, Real) or not math.isfinite(value) or not least <= float(value) <= most:
        raise ValueError(f"{name} must be {expected}; got {value!r}")
    return float(value)


def _for_each_prompt(given: object, name: str, prompts: int, **bounds: int) -> list[int]:
    if not _is_list(given):
        return [whole_number(given, name, **bounds)] * prompts
    assert isinstance(given, Iterable)
    values = [whole_number(value, name, **bounds) for value in given]
    if len(values) != prompts:
        raise ValueError(f"{name} has {len(values)} entries for {prompts} prompts; give one number, or one for each")
    return values


def _is_list(given: object) -> bool:
    return isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) == 1

"""Sampling with the policy itself: one call for a generation, and one for each later turn of its episodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vlkernels.backends.transformers.kept.budget import Room
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.generation.options import SamplingOptions
from vlkernels.generation.sampling import sample_groups
from vlkernels.generation.shared_prompts import SharedPrompts
from vlkernels.integrations.trl.generation import Generation
from vlkernels.integrations.trl.prompts import SKIPPED
from vlkernels.integrations.trl.ranks import ContextRanks
from vlkernels.training.accumulation import without_engine
from vlkernels.training.prompt_loader import Prompt

if TYPE_CHECKING:
    from trl import GRPOTrainer

Ids = list[int]

_MAX_SEQUENCES = 256  # in one rank's batch


class Rollouts:
    """Samples one generation. All ranks make each call together."""

    def __init__(self, trainer: GRPOTrainer, generation: Generation, ranks: ContextRanks) -> None:
        self._trainer, self._generation, self._ranks = trainer, generation, ranks

    def first_turn(self, keeps_prompts: bool) -> list[Ids]:
        """Return a completion for each of this rank's rows. A skipped row's is a stop token.

        With `keeps_prompts` their pass also serves the update, if it fits beside the cache of a whole batch of samples.
        """
        generation, trainer = self._generation, self._trainer
        sizes = Counter(index for index in generation.prompt_of if generation.keys[index] != SKIPPED)
        prompts, length = [generation.prompts[index] for index in sizes], trainer.generation_kwargs["max_new_tokens"]
        kept = None
        if keeps_prompts:
            room = Room(length, length * min(sizes.total(), _MAX_SEQUENCES * self._ranks.size))
            with trainer.accelerator.autocast():
                kept = generation.keep(without_engine(trainer.model_wrapped), list(sizes), room)
        sampled = self._sample(kept or prompts, list(sizes.values()), [length] * len(sizes))
        groups = dict(zip(sizes, map(iter, sampled), strict=True))
        stop = trainer.eos_token_ids[0]
        return self._ranks.own([next(groups[index]) if index in groups else [stop] for index in generation.prompt_of])

    def later_turn(self, episodes: Sequence[Prompt], room: Sequence[int]) -> list[Ids] | None:
        """Continue some of this rank's episodes, each by at most its `room`. Return None if no rank has any."""
        try:
            (most,) = check_ranks(self._ranks.world, RankReport(counts=[len(episodes)]))
        except Exception:
            self._generation.has_failed = True
            raise
        if not most:
            return None
        everyone = self._generation.exchange.all_gather(list(zip(episodes, room, strict=True)))
        pooled = [pair for theirs in everyone for pair in theirs]
        lengths = [min(max(length, 1), self._trainer.generation_kwargs["max_new_tokens"]) for _, length in pooled]
        sampled = self._sample([episode for episode, _ in pooled], [1] * len(pooled), lengths)
        first = sum(map(len, everyone[: self._ranks.rank]))
        return [ids for (ids,) in sampled[first : first + len(episodes)]]

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Enclose this rank's later turns. Afterwards it joins the others' until theirs are over too."""
        try:
            yield
        except Exception as error:
            if self._generation.has_failed:  # the other ranks have heard, and would not answer again
                raise
            check_ranks(self._ranks.world, error)
        while self.later_turn([], []) is not None:
            pass

    def _sample(self, prompts: list[Prompt] | SharedPrompts, sizes: list[int], lengths: list[int]) -> list[list[Ids]]:
        """Return `sizes[i]` completions of prompt i. TRL has merged `generation_kwargs` over its other settings."""
        asked = self._trainer.generation_kwargs
        options = SamplingOptions(
            n=sizes,
            max_new_tokens=lengths,
            temperature=asked["temperature"] if asked["do_sample"] else 0.0,
            top_k=asked["top_k"] if asked["top_k"] and asked["top_k"] > 0 else None,
            top_p=1.0 if asked["top_p"] is None else asked["top_p"],
            min_p=asked["min_p"],
            repetition_penalty=asked["repetition_penalty"] or 1.0,
            stop_tokens=asked["eos_token_id"],
            seed=None,
            cuda_graph=True,
            max_sequences=_MAX_SEQUENCES,
            memory_budget="auto",
        )
        with self._trainer.accelerator.autocast():
            groups = sample_groups(self._trainer.model, prompts, options)
        return [[tokens.tolist() for tokens in group.tokens] for group in groups]

"""Sampling with the policy itself: one call for a generation, and one for each later turn of its episodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from vlkernels.api import sample_group
from vlkernels.backends.transformers.wrappers import gathers_per_call
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.integrations.trl.generation import Generation
from vlkernels.integrations.trl.prompts import SKIPPED
from vlkernels.integrations.trl.ranks import ContextRanks
from vlkernels.training.prompt_loader import Prompt

if TYPE_CHECKING:
    from trl import GRPOTrainer

Ids = list[int]


class Rollouts:
    """Samples one generation. All ranks make each call together."""

    def __init__(self, trainer: GRPOTrainer, generation: Generation, ranks: ContextRanks) -> None:
        self._trainer, self._generation, self._ranks = trainer, generation, ranks

    def first_turn(self) -> list[Ids]:
        """Return a completion for each of this rank's rows. A skipped row's is a stop token."""
        generation, trainer = self._generation, self._trainer
        sizes = Counter(index for index in generation.prompt_of if generation.keys[index] != SKIPPED)
        prompts, length = [generation.prompts[index] for index in sizes], trainer.generation_kwargs["max_new_tokens"]
        sampled = self._sample(prompts, list(sizes.values()), [length] * len(sizes))
        groups = dict(zip(sizes, map(iter, sampled), strict=True))
        stop = trainer.eos_token_ids[0]
        return self._ranks.own([next(groups[index]) if index in groups else [stop] for index in generation.prompt_of])

    def later_turn(self, episodes: Sequence[Prompt], room: Sequence[int]) -> list[Ids] | None:
        """Continue some of this rank's episodes, each by at most its `room`. Return None if no rank has any."""
        if check_ranks(self._ranks.world, RankReport(counts=[len(episodes)])) == [0]:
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
            check_ranks(self._ranks.world, error)
        while self.later_turn([], []) is not None:
            pass

    def _sample(self, prompts: list[Prompt], sizes: list[int], lengths: list[int]) -> list[list[Ids]]:
        trainer, asked = self._trainer, self._trainer.generation_kwargs
        top_k = asked["top_k"] if asked["top_k"] and asked["top_k"] > 0 else None
        options = dict(temperature=asked["temperature"], top_k=top_k, top_p=asked["top_p"])
        options["stop_tokens"] = asked["eos_token_id"]
        (most,) = check_ranks(self._ranks.world, RankReport(counts=[len(prompts)]))
        with trainer.accelerator.autocast():
            groups = [
                sample_group(trainer.model, prompt, size, length, **options)
                for prompt, size, length in zip(prompts, sizes, lengths, strict=True)
            ]
            if gathers_per_call(trainer.model):  # FSDP keeps the ranks in step, so those with fewer make idle calls
                for _ in range(most - len(prompts)):
                    sample_group(trainer.model, {"input_ids": torch.tensor([trainer.eos_token_ids[:1]])}, 1, 1)
        return [[tokens.tolist() for tokens in group.tokens] for group in groups]

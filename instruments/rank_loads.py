"""How long a step takes, in tokens, with our dispatch and packs and with a trainer's own balancing.

Threads stand in for the ranks. The trainer gets its best case: rows balanced over the ranks, and then over equally many
micro-batches, by a search that ends within a few tenths of a percent of an even share.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Barrier
from typing import Any

import numpy as np
from transformers import Qwen3Config

from vlkernels.layout.spans import Ints
from vlkernels.training.balancing import PackLimits
from vlkernels.training.capacity import Capacity
from vlkernels.training.dispatching import Rows, assign_groups, micro_batches_by_group
from vlkernels.training.evening import Packing, evened
from vlkernels.training.joining import join_groups
from vlkernels.training.prefixes import Prefixes
from vlkernels.training.schedule import RankPacks, Schedule
from vlkernels.training.store import SampleStore

GROUP = 16
SCHEDULES = {"independent": (False, 1), "in step": (True, 1), "pipeline of 4": (False, 4), "both": (True, 4)}


@dataclass(frozen=True)
class Step:
    """One optimizer step. Lengths are log-normal around those given, and a hard question's completions are all long."""

    prompt: int
    completion: int
    groups_per_rank: int
    schedule: str = "independent"
    by_tokens: bool = True  # whether the trainer fills micro-batches up to `max_tokens`, or gives each one row
    sums_rows: bool = True  # as slime and NeMo-RL; otherwise, as in verl, ranks have equal rows and own micro-batches
    ranks: int = 8
    max_tokens: int = 100_000  # of a pack, and of a micro-batch
    seed: int = 0

    def lengths(self) -> tuple[Ints, Ints, Ints]:
        """Return each row's group, prompt length and whole length."""
        count, random = self.groups_per_rank * self.ranks, np.random.default_rng(self.seed)
        groups = np.arange(count).repeat(GROUP)
        prompts = (self.prompt * random.lognormal(0, 0.2, count)).astype(np.int64)[groups]
        spread = random.lognormal(0, 0.4, count)[groups] * random.lognormal(0, 0.4, len(groups))
        return groups, prompts, prompts + np.clip(self.completion * spread, 2, 2 * self.completion).astype(np.int64)

    def ratio(self) -> float:
        """Return our duration over the trainer's."""
        groups, prompts, lengths = self.lengths()
        in_step, stages = SCHEDULES[self.schedule]
        equal_rows = not self.sums_rows
        stock = self._micro_batches(lengths, _balanced(lengths, self.ranks, equal_rows))
        stock_packs = [RankPacks([lengths[rows].sum() for rows in batches]) for batches in stock]

        by_rank = assign_groups(
            groups, prompts, lengths, self.ranks, equal_rows, PackLimits(self.max_tokens, stages=stages)
        )
        own = self._micro_batches(lengths, by_rank)

        def run(rank: int, gather: Callable[[Any], list[Any]]) -> RankPacks:
            rows = by_rank[rank]
            batches = [[rows.index(row) for row in batch] for batch in own[rank]]
            if self.sums_rows:
                sizes, room = (lengths[rows], self.max_tokens) if self.by_tokens else ([1] * len(rows), 1)
                batches = micro_batches_by_group(groups[rows], sizes, room)
            capacity = Capacity(
                _prefixes(groups[rows], prompts[rows], lengths[rows]), self.max_tokens, None, True, False
            )
            packing = Packing(join_groups(batches, capacity, not self.sums_rows), batches)
            if in_step or stages > 1:
                packing = evened(packing, capacity, Schedule(gather, in_step, stages), self.sums_rows, equal_rows)
            return capacity.sizes(packing.cuts)

        duration = Schedule(list, in_step, stages).duration
        return duration(in_threads(self.ranks, run)) / duration(stock_packs)

    def _micro_batches(self, lengths: Ints, by_rank: Sequence[Rows]) -> list[list[Rows]]:
        if not self.by_tokens:
            return [[[row] for row in rows] for rows in by_rank]
        count = max(math.ceil(lengths[rows].sum() / self.max_tokens) for rows in by_rank)
        return [
            [[rows[place] for place in batch] for batch in _balanced(lengths[rows], count, False) if batch]
            for rows in by_rank
        ]


def in_threads(ranks: int, run: Callable[[int, Callable[[Any], list[Any]]], Any]) -> list[Any]:
    """Call `run(rank, gather)` for each rank, with a `gather` that is a collective among them."""
    barrier, values = Barrier(ranks), [None] * ranks

    def gather(rank: int, value: Any) -> list[Any]:
        values[rank] = value
        barrier.wait()
        everyone = list(values)
        barrier.wait()
        return everyone

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run, rank, partial(gather, rank)) for rank in range(ranks)]
        for future in futures:
            future.add_done_callback(lambda done: done.exception() and barrier.abort())
        return [future.result() for future in futures]


def _balanced(lengths: Ints, bins: int, equal_rows: bool) -> list[Rows]:
    return assign_groups(range(len(lengths)), [0] * len(lengths), lengths, bins, equal_rows)


def _prefixes(groups: Ints, prompts: Ints, lengths: Ints) -> Prefixes:
    store = SampleStore(Qwen3Config())
    read = {
        group: store.prompt({"input_ids": np.full((1, size), group)})
        for group, size in set(zip(groups, prompts, strict=True))
    }
    samples = [
        store.sample(read[group], np.full(length - prompt, 10_000 + row))
        for row, (group, prompt, length) in enumerate(zip(groups, prompts, lengths, strict=True))
    ]
    return Prefixes(samples, store.architecture, None)

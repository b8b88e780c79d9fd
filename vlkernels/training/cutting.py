"""Cutting a rank's rows into packs, so that groups stay whole and the trainer's micro-batches stay its own."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.layout.transfers import to_device, to_numpy
from vlkernels.packing.sample import Sample
from vlkernels.runtime.job import is_distributed
from vlkernels.training.drivers import driver_of
from vlkernels.training.plan import Plan, RowPack
from vlkernels.training.prefixes import Prefixes

Rows = list[int]
Joins = Callable[[Sequence[Rows]], bool]
_FORWARD_SHARE = 1 / 3  # of a forward and backward pass
_WORTH_CUTTING = 1.25  # a pack must be this many times as long as its longest part for a cut to save much memory


@dataclass(frozen=True)
class _Capacity:
    """What may go into one pack."""

    prefixes: Prefixes
    max_tokens: int
    max_samples: int | None
    from_budget: bool  # or else the caller set `max_tokens`
    is_given: bool  # a pack that is over such a budget is refused

    def fits(self, parts: Sequence[Rows]) -> bool:
        rows = list(chain(*parts))
        return self._has_room_for(rows) and self.prefixes.pack_rows(rows) <= self.max_tokens

    def joins(self, parts: Sequence[Rows]) -> bool:
        """Whether the parts fit, or have so much in common that cutting them apart would save little memory.

        Each pack holds its whole prompt. Where that alone fills the budget, a pack for each sample would take nearly
        as much memory as one for the group, and many times as long.
        """
        if self.fits(parts):
            return True
        rows, groups = list(chain(*parts)), self.prefixes.groups
        if not (self.from_budget and self._has_room_for(rows)):
            return False
        longest = max(parts, key=self.prefixes.pack_rows)
        if self.is_given and self.fits([longest]):
            return False
        adds_no_prompt = set(groups[rows]) == set(groups[longest])
        return adds_no_prompt and self.prefixes.pack_rows(rows) <= _WORTH_CUTTING * self.prefixes.pack_rows(longest)

    def _has_room_for(self, rows: Rows) -> bool:
        return len(rows) <= (self.max_samples or len(rows))


def cut_packs(
    model: Any,
    samples: Sequence[Sample],
    micro_batches: Sequence[Sequence[int]] | None = None,
    *,
    groups: Sequence[int] | None = None,
    max_tokens: int | None = None,
    max_sequences: int | None = None,
    in_step: Sequence[Any] | None = None,
    same_cuts: bool = False,
    rescore: bool = False,
) -> Plan:
    """Join the micro-batches that have a group in common into one pack, or into as few as fit.

    A micro-batch is never cut. Where one fills the activation budget by itself, others with the same prompts still join
    it, until the pack is a quarter longer. Ranks with fewer packs than others get empty ones.

    Args:
        model: a patched Transformers model or a Megatron one, as the trainer holds it.
        micro_batches: the trainer's own, each as indexes into `samples`. By default each row is one.
        groups: a number for each sample, equal within a group. By default groups are found by what rows start with.
        max_tokens: a pack's most tokens. By default, what the model's activation budget allows.
        max_sequences: a pack's most samples.
        in_step: the process groups whose ranks all make this call, and must run equally many packs. By default all
            ranks. The ranks that run one pack together agree on the budget in any case.
        same_cuts: for a loss that communicates, as one that gathers its metrics does. The micro-batches keep their
            order, and all ranks cut them at the same places. The ranks must have equally many. It excludes
            `rescore`.
        rescore: for micro-batches that scatter the groups. Where that is cheaper, the packs follow the groups alone.
            All but the first of such packs are scored twice: by `score_ahead`, for the losses, and later for their
            gradients. It is exact for any loss, but not with dropout or a MoE's balance loss.
    """
    comms = [Communicator(group) for group in ([None] * is_distributed() if in_step is None else in_step)]
    driver = driver_of(model)
    if in_step is not None and max_tokens is None:
        comms = [*driver.pack_groups(), *comms]
    try:
        with torch.enable_grad():  # a plan may be cut in one pass, and serve the update too
            bound = driver.max_tokens() if max_tokens is None else max_tokens
        batches = _checked(micro_batches, len(samples))
        prefixes = Prefixes(samples, driver.architecture, groups)
        outcome: Any = [-(sys.maxsize if bound is None else bound), len(batches), -len(batches)]
        outcome.append(int(max_tokens is None and driver.has_given_budget()))
    except Exception as error:
        outcome = error
    least, most_batches, fewest_batches, is_given = np.abs(_largest(comms, outcome)).tolist()
    if same_cuts and most_batches != fewest_batches:
        raise ValueError(
            f"the ranks have from {fewest_batches} to {most_batches} micro-batches, but a loss that communicates needs "
            "equally many on each; give them equal numbers of rows"
        )
    capacity = _Capacity(prefixes, least, max_sequences, max_tokens is None, bool(is_given))
    plan = Plan(samples, batches, prefixes.groups, driver.cp_size)

    def pack(rows: Rows, indexes: Rows) -> RowPack:
        return RowPack.of(plan, rows, indexes, driver.architecture, driver.ranks)

    if same_cuts:
        plan.packs = [pack(_rows_of(batches, run), run) for run in _common_runs(batches, capacity, comms)]
        return plan
    for linked in _linked(batches, prefixes):
        whole = _runs(linked, batches, capacity.joins)
        apart = _by_group(_rows_of(batches, linked), capacity) if rescore else []
        if len(apart) > 1 and _is_better(apart, [_rows_of(batches, run) for run in whole], capacity):
            later = [pack(rows, []) for rows in apart[1:]]
            plan.packs += [pack(apart[0], sorted(linked)), *later]
            plan.ahead += later
        else:
            plan.packs += [pack(_rows_of(batches, sorted(run)), sorted(run)) for run in whole]
    counts = _largest(comms, [len(plan.packs), len(plan.ahead)])
    for packs, count in zip((plan.packs, plan.ahead), counts, strict=True):
        packs += [pack([], []) for _ in range(count - len(packs))]
    return plan


def _checked(micro_batches: Sequence[Sequence[int]] | None, samples: int) -> list[Rows]:
    if micro_batches is None:
        return [[row] for row in range(samples)]
    batches = [[int(row) for row in batch] for batch in micro_batches]
    rows = list(chain(*batches))
    if not all(batches) or len(set(rows)) != len(rows) or not all(0 <= row < samples for row in rows):
        raise ValueError(
            f"each micro-batch must be a non-empty list of indexes into the {samples} samples, with no index twice; "
            f"got {batches}"
        )
    return batches


def _largest(comms: Sequence[Communicator], outcome: list[int] | Exception) -> list[int]:
    """Each count's largest over the ranks. An error on one is raised on all."""
    for comm in comms:
        try:
            outcome = check_ranks(comm, outcome if isinstance(outcome, Exception) else RankReport({}, outcome))
        except Exception as error:
            outcome = error
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _rows_of(batches: Sequence[Rows], indexes: Sequence[int]) -> Rows:
    return [row for index in indexes for row in batches[index]]


def _linked(batches: Sequence[Rows], prefixes: Prefixes) -> list[Rows]:
    """The sets of micro-batches that groups link. In each, those with the same groups are neighbours."""
    sets: list[tuple[set[int], Rows]] = []
    for index, rows in enumerate(batches):
        groups, members = set(prefixes.groups[rows].tolist()), [index]
        for other in [other for other in sets if other[0] & groups]:
            sets.remove(other)
            groups, members = groups | other[0], members + other[1]
        sets.append((groups, members))

    def place(index: int) -> tuple[Rows, int]:
        return np.unique(prefixes.groups[batches[index]]).tolist(), prefixes.places[batches[index]].min()

    return [sorted(members, key=place) for members in sorted((members for _, members in sets), key=min)]


def _runs(indexes: Rows, batches: Sequence[Rows], joins: Joins) -> list[Rows]:
    """Consecutive ones of `indexes`, as many at a time as may be joined."""
    runs: list[Rows] = []
    for index in indexes:
        if runs and joins([batches[member] for member in (*runs[-1], index)]):
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs


def _by_group(rows: Rows, capacity: _Capacity) -> list[Rows]:
    """As many whole groups at a time as fit. The largest pack comes first, since that one is scored only once."""
    prefixes, pieces = capacity.prefixes, []
    groups: dict[int, list[Rows]] = {}
    for row in sorted(rows, key=prefixes.places.__getitem__):
        groups.setdefault(prefixes.groups[row], []).append([row])
    for group in groups.values():
        pieces += [_rows_of(group, run) for run in _runs([*range(len(group))], group, capacity.joins)]
    packs = [_rows_of(pieces, run) for run in _runs([*range(len(pieces))], pieces, capacity.fits)]
    return sorted(packs, key=prefixes.pack_rows, reverse=True)


def _is_better(apart: list[Rows], whole: list[Rows], capacity: _Capacity) -> bool:
    """Memory decides where `whole` does not fit, and otherwise time."""
    sizes, whole_sizes = ([capacity.prefixes.pack_rows(rows) for rows in packs] for packs in (apart, whole))
    apart_fits, whole_fits = (all(capacity.fits([rows]) for rows in packs) for packs in (apart, whole))
    if not whole_fits and (apart_fits or _WORTH_CUTTING * max(sizes) < max(whole_sizes)):
        return True
    return sum(sizes) + _FORWARD_SHARE * sum(sizes[1:]) < sum(whole_sizes)


def _common_runs(batches: Sequence[Rows], capacity: _Capacity, comms: Sequence[Communicator]) -> list[Rows]:
    """Each ends at the first place that parts no group on any rank, or else where it is full on one."""
    count, prefixes = len(batches), capacity.prefixes
    last_use = {group: index for index, rows in enumerate(batches) for group in prefixes.groups[rows].tolist()}
    reaches = np.maximum.accumulate([max(map(last_use.__getitem__, prefixes.groups[rows])) for rows in batches] or [0])
    stops, stop = [], 0
    for start in range(count):
        # The end of a longer run holds for this one only if what is left of it may still be joined.
        stop = stop if stop > start + 1 and capacity.joins(batches[start:stop]) else start + 1
        while stop < count and capacity.joins(batches[start : stop + 1]):
            stop += 1
        stops.append(stop)
    table = np.array([stops, reaches[:count] == np.arange(count)], dtype=np.int64)
    for comm in comms:
        dist.all_reduce(shared := to_device(table, comm.device), dist.ReduceOp.MIN, comm.group)
        table = to_numpy(shared)
    (stops, ends), runs, start = table.tolist(), [], 0
    while start < count:
        stop = next((index + 1 for index in range(start, stops[start]) if ends[index]), stops[start])
        runs.append([*range(start, stop)])
        start = stop
    return runs

"""Splitting a rank's sequences into packs, so that groups stay whole and the trainer's micro-batches stay its own.

There are three strategies: `_join_linked` (the default), `_join_in_lockstep` and `_split_by_group`.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from vlkernels.backends.selection import backend_of
from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.layout.transfers import to_device, to_numpy
from vlkernels.packing.sample import Sample
from vlkernels.runtime.job import is_distributed
from vlkernels.training.dispatching import Rows
from vlkernels.training.packs import Plan, RowPack
from vlkernels.training.prefixes import Prefixes

_FORWARD_SHARE = 1 / 3  # of a forward and backward pass
_WORTH_CUTTING = 1.25  # a pack must be this many times as long as its longest part for a cut to save much memory


class _Cut(NamedTuple):
    """What a strategy decides for one pack."""

    rows: Rows
    micro_batches: list[int]  # whose losses it computes; with none, its rows go through the gradient cache


@dataclass(frozen=True)
class _Capacity:
    """What may go into one pack."""

    prefixes: Prefixes
    max_tokens: int
    max_sequences: int | None
    from_budget: bool  # whether `max_tokens` comes from the activation budget, and not from the caller
    is_strict: bool  # whether the user set that budget, so that a pack over it is refused

    def fits(self, parts: Sequence[Rows]) -> bool:
        rows = list(chain(*parts))
        return self._has_room_for(rows) and self.prefixes.pack_tokens(rows) <= self.max_tokens

    def joins(self, parts: Sequence[Rows]) -> bool:
        """Tell whether the parts fit, or have so much in common that splitting them would save little memory.

        Each pack holds its whole prompt. Where that alone fills the budget, a pack for each sample would take nearly
        as much memory as one for the group, and many times as long.
        """
        if self.fits(parts):
            return True
        rows, groups = list(chain(*parts)), self.prefixes.groups
        if not (self.from_budget and self._has_room_for(rows)):
            return False
        longest = max(parts, key=self.prefixes.pack_tokens)
        if self.is_strict and self.fits([longest]):
            return False
        adds_no_prompt = set(groups[rows]) == set(groups[longest])
        return adds_no_prompt and self.prefixes.pack_tokens(rows) <= _WORTH_CUTTING * self.prefixes.pack_tokens(longest)

    def _has_room_for(self, rows: Rows) -> bool:
        return len(rows) <= (self.max_sequences or len(rows))


def cut_packs(
    model: nn.Module,
    samples: Sequence[Sample],
    micro_batches: Sequence[Sequence[int]] | None = None,
    *,
    groups: Sequence[int] | None = None,
    most_rows: int | None = None,
    most_samples: int | None = None,
    in_step: Sequence[dist.ProcessGroup | None] | None = None,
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
        most_rows: a pack's most tokens. By default, what the model's activation budget allows.
        most_samples: a pack's most samples.
        in_step: the process groups whose ranks all make this call, and must run equally many packs. By default all
            ranks. The ranks that run one pack together agree on the budget in any case.
        same_cuts: for a loss that communicates, as one that gathers its metrics does. The micro-batches keep their
            order, and all ranks cut them at the same places. The ranks must have equally many. It excludes
            `rescore`.
        rescore: for micro-batches that scatter the groups. Where that is cheaper, the packs follow the groups alone,
            with gradient caching: all but the first run twice, in `score_ahead` for the losses and later for their
            gradients. It is exact for any loss, but not with dropout or a MoE's balance loss.
    """
    backend, from_budget = backend_of(model), most_rows is None
    if in_step is None:
        comms = [Communicator(None)] if is_distributed() else []
    else:
        comms = [*(backend.pack_groups() if from_budget else []), *map(Communicator, in_step)]

    report: RankReport | Exception
    try:
        with torch.enable_grad():  # a plan may be cut in a pass without gradients, and used for the update too
            bound = backend.max_tokens() if most_rows is None else most_rows
        batches = _checked(micro_batches, len(samples))
        prefixes = Prefixes(samples, backend.architecture, groups)
        is_strict = from_budget and backend.has_given_budget()
        # The ranks get each count's maximum, so those whose minimum is wanted are negated.
        report = RankReport(counts=[-(sys.maxsize if bound is None else bound), -len(batches), len(batches), is_strict])
    except Exception as error:
        report = error
    least_tokens, fewest_batches, most_batches, any_strict = map(abs, check_ranks(comms, report))
    capacity = _Capacity(prefixes, least_tokens, most_samples, from_budget, bool(any_strict))

    if not same_cuts:
        cuts = []
        for linked in _linked_sets(batches, prefixes):
            joined = _join_linked(linked, batches, capacity)
            by_group = _split_by_group(linked, batches, capacity) if rescore else []
            cuts += by_group if len(by_group) > 1 and _is_worth_caching(by_group, joined, capacity) else joined
    elif most_batches == fewest_batches:
        cuts = _join_in_lockstep(batches, capacity, comms)
    else:
        raise ValueError(
            f"the ranks have from {fewest_batches} to {most_batches} micro-batches, but a loss that communicates needs "
            "equally many on each; give them equal numbers of rows"
        )

    def pack(cut: _Cut) -> RowPack:
        return RowPack.of(plan, cut.rows, cut.micro_batches, backend.architecture, backend.ranks)

    plan = Plan(samples, batches, prefixes.groups, backend.cp_size)
    plan.packs = [pack(cut) for cut in cuts]
    plan.ahead = [one for one in plan.packs if not one.micro_batches]
    if not same_cuts:
        counts = check_ranks(comms, RankReport(counts=[len(plan.packs), len(plan.ahead)]))
        for packs, count in zip((plan.packs, plan.ahead), counts, strict=True):
            packs += [pack(_Cut([], [])) for _ in range(count - len(packs))]
    return plan


def _join_linked(linked: list[int], batches: Sequence[Rows], capacity: _Capacity) -> list[_Cut]:
    """Join whole micro-batches that have groups in common, as many at a time as fit."""
    runs = [sorted(run) for run in _greedy_runs(linked, batches, capacity.joins)]
    return [_Cut(_rows_of(batches, run), run) for run in runs]


def _split_by_group(linked: list[int], batches: Sequence[Rows], capacity: _Capacity) -> list[_Cut]:
    """Take the micro-batches apart, and pack as many whole groups at a time as fit. This needs gradient caching.

    The first pack computes all the losses. It is the largest, since it alone runs only once.
    """
    prefixes = capacity.prefixes
    groups: dict[int, list[Rows]] = {}  # each with its rows, one to a list
    for row in sorted(_rows_of(batches, linked), key=prefixes.places.__getitem__):
        groups.setdefault(prefixes.groups[row], []).append([row])
    pieces = [piece for group in groups.values() for piece in _merged(group, capacity.joins)]
    first, *others = sorted(_merged(pieces, capacity.fits), key=prefixes.pack_tokens, reverse=True)
    return [_Cut(first, sorted(linked)), *(_Cut(rows, []) for rows in others)]


def _join_in_lockstep(batches: Sequence[Rows], capacity: _Capacity, comms: Sequence[Communicator]) -> list[_Cut]:
    """Join consecutive micro-batches, the same ones on all ranks.

    A pack ends at the first place that splits no group on any rank, or else where it is full on one.
    """
    count, groups = len(batches), [capacity.prefixes.groups[rows].tolist() for rows in batches]
    last_use = {group: index for index, used in enumerate(groups) for group in used}
    needed_until = np.maximum.accumulate([max(last_use[group] for group in used) for used in groups] or [0])
    ends_groups = needed_until[:count] == np.arange(count)  # whether no group goes on after each micro-batch

    full_at, stop = [], 0  # where a pack that starts at each micro-batch must stop
    for start in range(count):
        # The end of a longer run holds for this one only if what is left of it may still be joined.
        stop = stop if stop > start + 1 and capacity.joins(batches[start:stop]) else start + 1
        while stop < count and capacity.joins(batches[start : stop + 1]):
            stop += 1
        full_at.append(stop)

    table = np.array([full_at, ends_groups], dtype=np.int64)
    for comm in comms:
        on_device = to_device(table, comm.device)
        dist.all_reduce(on_device, dist.ReduceOp.MIN, comm.group)
        table = to_numpy(on_device)
    full_at, ends_groups = table.tolist()

    cuts, start = [], 0
    while start < count:
        stop = next((index + 1 for index in range(start, full_at[start]) if ends_groups[index]), full_at[start])
        cuts.append(_Cut(_rows_of(batches, range(start, stop)), [*range(start, stop)]))
        start = stop
    return cuts


def _is_worth_caching(by_group: list[_Cut], joined: list[_Cut], capacity: _Capacity) -> bool:
    """Choose by memory where the joined micro-batches do not fit, and otherwise by time."""
    sizes = [capacity.prefixes.pack_tokens(cut.rows) for cut in by_group]
    joined_sizes = [capacity.prefixes.pack_tokens(cut.rows) for cut in joined]
    fits, joined_fits = (all(capacity.fits([cut.rows]) for cut in cuts) for cuts in (by_group, joined))
    if not joined_fits and (fits or _WORTH_CUTTING * max(sizes) < max(joined_sizes)):
        return True
    return sum(sizes) + _FORWARD_SHARE * sum(sizes[1:]) < sum(joined_sizes)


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


def _rows_of(batches: Sequence[Rows], indexes: Sequence[int]) -> Rows:
    return [row for index in indexes for row in batches[index]]


def _linked_sets(batches: Sequence[Rows], prefixes: Prefixes) -> list[list[int]]:
    """Find the sets of micro-batches that groups link. In each, those with the same groups are neighbours."""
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


def _greedy_runs(
    indexes: Sequence[int], parts: Sequence[Rows], joins: Callable[[Sequence[Rows]], bool]
) -> list[list[int]]:
    """Split `indexes` into consecutive runs, each as long as its `parts` may be joined."""
    runs: list[list[int]] = []
    for index in indexes:
        if runs and joins([parts[member] for member in (*runs[-1], index)]):
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs


def _merged(parts: Sequence[Rows], joins: Callable[[Sequence[Rows]], bool]) -> list[Rows]:
    return [_rows_of(parts, run) for run in _greedy_runs(range(len(parts)), parts, joins)]

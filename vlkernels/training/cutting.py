"""Splitting a rank's sequences into packs, so that much is shared and the trainer's micro-batches stay its own.

The strategies are in `joining`, which shares the most, and `evening`, which keeps the other ranks and stages busy.
"""

import math
import sys
from collections.abc import Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch import nn

from vlkernels.backends.selection import backend_of
from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.packing.sample import Sample
from vlkernels.runtime.job import is_distributed
from vlkernels.training.balancing import PackLimits
from vlkernels.training.capacity import Capacity, Cut
from vlkernels.training.dispatching import Rows
from vlkernels.training.evening import Packing, evened
from vlkernels.training.joining import join_groups, join_in_lockstep
from vlkernels.training.packs import Plan, RowPack
from vlkernels.training.prefixes import Prefixes
from vlkernels.training.schedule import Schedule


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
    sums_rows: bool = False,
    even: bool = True,
) -> Plan:
    """Join the micro-batches that have a group in common into one pack, or into as few as fit.

    A micro-batch is never cut. Where one fills the activation budget by itself, others with the same prompts still join
    it, until the pack is a quarter longer. Ranks with fewer packs than others get empty ones. Where a pipeline,
    FSDP2 or expert parallelism would wait for whole groups longer than sharing saves, the packs are made even instead.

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
        sums_rows: for a loss that weighs a row alike in any micro-batch. Even packs may then have other micro-batches
            than those given, so read them from the plan.
        even: False keeps groups whole, however long the other ranks or stages wait.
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
    capacity = Capacity(prefixes, least_tokens, most_samples, from_budget, bool(any_strict))

    schedule = Schedule.of(backend, comms)

    if not same_cuts:
        packing = Packing(join_groups(batches, capacity, rescore), batches)
        if even and (schedule.in_step or schedule.stages > 1):
            packing = evened(packing, capacity, schedule, sums_rows and not backend.has_balance_loss, rescore)
    elif most_batches == fewest_batches:
        packing = Packing(join_in_lockstep(batches, capacity, schedule), batches)
    else:
        raise ValueError(
            f"the ranks have from {fewest_batches} to {most_batches} micro-batches, but a loss that communicates needs "
            "equally many on each; give them equal numbers of rows"
        )

    def pack(cut: Cut) -> RowPack:
        return RowPack.of(plan, cut.rows, cut.micro_batches, backend.architecture, backend.ranks)

    max_tokens = capacity.max_tokens if capacity.has_max_tokens else math.inf
    limits = PackLimits(max_tokens, most_samples or math.inf, backend.stages)
    plan = Plan(samples, packing.batches, prefixes.groups, backend.cp_size, limits=limits)
    plan.packs = [pack(cut) for cut in packing.cuts]
    plan.ahead = [one for one in plan.packs if not one.micro_batches]
    plan.compare_ranks(schedule)
    for packs, by_rank in zip((plan.packs, plan.ahead), zip(*plan.by_rank, strict=True), strict=True):
        packs += [pack(Cut([], [])) for _ in range(max(map(len, by_rank)) - len(packs))]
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

"""Planning a job on all its ranks together, before any kernel starts, so that no rank is left waiting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.consistency import RankReport, check_ranks, nodes_of
from vlkernels.distributed.parallelism import Parallelism
from vlkernels.packing.batches import NeedsStockPath
from vlkernels.runtime.job import Job

AnyJob = TypeVar("AnyJob", bound=Job)


@dataclass(frozen=True)
class Lockstep:
    """Ranks that may have other packs but must make the same calls, as those that FSDP shards a model over."""

    groups: Sequence[Communicator]  # for `check_ranks`, which connect all of them
    tower: bool  # whether each call of it communicates
    head: bool  # likewise


def plan_job(
    build: Callable[[], AnyJob],
    parallelism: Parallelism,
    setup: Callable[[], Mapping[str, object]] = dict,
    lockstep: Lockstep | None = None,
) -> AnyJob:
    """Build this rank's job, and check in one small collective that the ranks of TP x CP built the same.

    An error in `build` on one rank, or `NeedsStockPath`, is raised on all of them and on all in `lockstep`. So read
    and pack the input inside `build`. `setup` describes what must be equal in the model too.
    """
    comm = parallelism.tp_cp
    groups = _groups_to_ask(comm, lockstep.groups if lockstep else [])
    fallback = NeedsStockPath("the packed path does not support another rank's call")
    try:
        must_match = dict(setup()) if comm else {}
        try:
            job = build()
            counts = [job.tower_work.calls, job.head_calls, job.checkpoint_policy.level, job.needs_all_tokens, False]
        except NeedsStockPath as reason:
            job, counts, fallback = None, [0, 0, 0, 0, True], reason
        report: RankReport | Exception = RankReport(counts=counts)
        if comm:
            leader = dist.get_group_rank(groups[0].group, dist.get_global_rank(comm.group, 0))
            report = RankReport(
                must_match | (job.must_match() if job else {"arguments": str(fallback)}), counts, leader
            )
    except Exception as error:
        report = error
    tower_calls, head_calls, level, needs_all_tokens, any_falls_back = check_ranks(
        groups, report
    )  # the largest of each
    if any_falls_back or job is None:
        raise fallback

    job.checkpoint_policy.level, job.needs_all_tokens = level, bool(needs_all_tokens)
    if lockstep and lockstep.tower:
        job.tower_work.calls = tower_calls
    if lockstep and lockstep.head:
        job.head_calls = head_calls
    if parallelism.tp and parallelism.tp_size > 1:
        nodes_of(parallelism.tp)  # once: NCCL needs a collective of a whole group before sends that some ranks sit out
    job.connect()
    return job


def _groups_to_ask(comm: Communicator | None, others: Sequence[Communicator]) -> Sequence[Communicator]:
    """List the groups for `check_ranks`. The first holds all of `comm`, and is usually the only one."""
    if comm is None or (others and _ranks_of(comm) <= _ranks_of(others[0])):
        return others
    return [comm, *others]


def _ranks_of(comm: Communicator) -> set[int]:
    return set(dist.get_process_group_ranks(comm.group))

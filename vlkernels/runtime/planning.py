"""Planning a job with every rank's consent, before any kernel starts, so that no rank is left waiting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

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

    groups: Sequence[Communicator]  # through which, asked in turn, news reaches all of them
    tower: bool  # whether each call of it communicates
    head: bool


def plan_job(
    build: Callable[[], AnyJob],
    parallelism: Parallelism,
    setup: Callable[[], Mapping[str, Any]] = dict,
    lockstep: Lockstep | None = None,
) -> AnyJob:
    """Build this rank's job, and check in one small collective that the ranks of TP x CP built the same.

    An error in `build` on one rank, or `NeedsStockPath`, is raised on all of them and on all in `lockstep`. So read
    and pack the input inside `build`. `setup` gives named facts of the model that must be equal too.
    """
    comm = parallelism.tp_cp
    job, failure, facts = None, None, dict[str, Any]()
    fallback = NeedsStockPath("another rank's call cannot be served by the packed path")
    try:
        facts = dict(setup()) if comm else {}
        job = build()
    except NeedsStockPath as reason:
        fallback = reason
    except Exception as error:
        failure = error

    counts = _counts(job) if job else [0, 0, 0, 0, 1]
    for index, group in enumerate(_groups_to_ask(comm, lockstep.groups if lockstep else [])):
        report = RankReport({}, counts)
        if index == 0 and comm:
            leader = dist.get_group_rank(group.group, dist.get_global_rank(comm.group, 0))
            report = RankReport(facts | (job.must_match() if job else {"arguments": str(fallback)}), counts, leader)
        try:
            counts = check_ranks(group, failure or report)
        except Exception as error:
            failure = error
    tower_calls, head_calls, step, needs_all_tokens, any_falls_back = counts
    if failure or any_falls_back or job is None:
        raise failure or fallback

    job.checkpoint_policy.level, job.needs_all_tokens = step, bool(needs_all_tokens)
    if lockstep and lockstep.tower:
        job.tower_work.calls = tower_calls
    if lockstep and lockstep.head:
        job.head_calls = head_calls
    if parallelism.tp and parallelism.tp_size > 1:
        nodes_of(parallelism.tp)  # once: NCCL needs a collective of a whole group before sends that some ranks sit out
    job.connect()
    return job


def _counts(job: Job) -> list[int]:
    """Every rank takes the largest of each."""
    return [job.tower_work.calls, job.head_calls, job.checkpoint_policy.level, job.needs_all_tokens, 0]


def _groups_to_ask(comm: Communicator | None, others: Sequence[Communicator]) -> Sequence[Communicator]:
    """The first holds `comm`, and is usually the only one."""
    if comm is None or (others and _ranks_of(comm) <= _ranks_of(others[0])):
        return others
    return [comm, *others]


def _ranks_of(comm: Communicator) -> set[int]:
    return set(dist.get_process_group_ranks(comm.group))

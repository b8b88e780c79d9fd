"""The last pipeline stage's output: log-probs of the scored tokens, from one shard of a chunk of logits at a time."""

from collections.abc import Callable
from math import ceil

import numpy as np
import torch
from torch import Tensor

from vlkernels.distributed.communicator import Communicator, gather_for_one_loss, gather_rows
from vlkernels.host_data import to_device
from vlkernels.integrations.swift.job import Job
from vlkernels.layout.spans import Ints
from vlkernels.ops.logprob import token_logprobs
from vlkernels.ops.module_state import ModuleState
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.packing.pack import NO_ROW
from vlkernels.rules import head_calls
from vlkernels.runtime.recompute import recomputed


def score(
    head: Callable[[Tensor], Tensor],
    state: ModuleState,
    hidden: Tensor,
    job: Job,
    vocabulary: int,
    temperature: float,
    entropy: bool,
) -> Tensor:
    """[samples, longest, 1] on every rank, or [..., 2] with the entropy. `hidden` is [held, width].

    `head` is the model's column-parallel output layer: it gives this rank's share of the `vocabulary`.
    """
    predictors, tp = job.group.predictors, job.tp
    asked = np.flatnonzero(predictors.ravel() != NO_ROW)
    rows = predictors.ravel()[asked]
    order = np.lexsort((rows, job.owners[rows]))  # as the answers are gathered: by rank, and then by slice
    asked, rows = asked[order], rows[order]
    mine = job.owners[rows] == job.cp.rank

    count, shard_size = int(mine.sum()), vocabulary // tp.size
    calls = head_calls(count, shard_size)
    padding = max(1, ceil(count / calls / tp.size)) * tp.size * calls - count
    hidden = torch.nn.functional.pad(_select(hidden, rows[mine], job), (0, 0, 0, padding))
    targets = to_device(np.pad(job.group.targets.ravel()[asked[mine]], (0, padding)), job.device)
    targets = targets - tp.rank * shard_size

    def run(hidden: Tensor, targets: Tensor) -> Tensor:
        if job.sequence_parallel:  # the layer gathers the ranks' rows itself
            hidden = hidden.chunk(tp.size)[tp.rank]
        return _shard_statistics(head(hidden[:, None]).squeeze(1), targets, temperature, entropy)

    chunks = zip(hidden.chunk(calls), targets.chunk(calls), strict=True)
    answers = _combine(torch.cat([recomputed(run, *chunk, state=state) for chunk in chunks])[:count], tp)
    answers = gather_for_one_loss(answers, np.bincount(job.owners[rows], minlength=job.cp.size).tolist(), job.cp)
    places = np.full(predictors.size, NO_ROW)
    places[asked] = np.arange(len(asked))
    return place_rows(answers, RowMap(places, len(asked), job.device), "auto").unflatten(0, predictors.shape)


def _select(hidden: Tensor, rows: Ints, job: Job) -> Tensor:
    """The hidden states at some of the context-parallel rank's pack rows, ascending, on each of its ranks."""
    held = RowMap(job.among_held(rows[np.isin(rows, job.held)]), len(hidden), job.device)
    selected = place_rows(hidden, held, "auto")
    if not job.sequence_parallel:
        return selected
    return gather_rows(selected, [int(np.isin(rows, part).sum()) for part in job.slices], job.tp)


def _shard_statistics(logits: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
    """Per row: the target's logit, or 0 if another shard has it; the shard's log-sum-exp; and its entropy."""
    nearest = targets.clamp(0, logits.shape[1] - 1)
    within = token_logprobs(logits, nearest, temperature, entropy, "auto")
    logit = logits.gather(1, nearest[:, None]).to(within.dtype) / temperature
    return torch.cat([logit * (nearest == targets)[:, None], logit - within[:, :1], within[:, 1:]], dim=1)


def _combine(statistics: Tensor, tp: Communicator) -> Tensor:
    shards = gather_for_one_loss(statistics[None], [1] * tp.size, tp)
    logit, lse, entropy = shards[..., :1], shards[..., 1:2], shards[..., 2:]
    total = lse.logsumexp(0)
    log_share = lse - total
    return torch.cat([logit.sum(0) - total, (log_share.exp() * (entropy - log_share)).sum(0)], dim=1)

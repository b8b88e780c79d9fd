"""Log-probs from hidden states, a chunk of logits at a time in both directions, and one shard of them under TP."""

from collections.abc import Callable
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlkernels.distributed.communicator import Communicator, gather_for_one_loss
from vlkernels.distributed.parallelism import Parallelism
from vlkernels.ops.logprob import token_logprobs
from vlkernels.ops.module_state import ModuleState
from vlkernels.runtime.recompute import recomputed


def chunked_logprobs(
    head: Callable[[Tensor], Tensor],
    state: ModuleState,
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    entropy: bool,
    calls: int,
    parallelism: Parallelism,
    backend: str,
) -> Tensor:
    """Return `token_logprobs` of the head's logits, in `calls` chunks. `state` is that of the head's modules."""
    tp, count = parallelism.tp, len(hidden)
    if tp:  # its layers need equal, non-empty parts
        padding = max(1, ceil(count / calls / tp.size)) * tp.size * calls - count
        hidden, targets = pad(hidden, (0, 0, 0, padding)), pad(targets, (0, padding))

    def run(hidden: Tensor, targets: Tensor) -> Tensor:
        if tp is None:
            return token_logprobs(head(hidden), targets, temperature, entropy, backend)
        logits = head(hidden.chunk(tp.size)[tp.rank] if parallelism.sequence_parallel else hidden)
        return _shard_statistics(logits, targets - tp.rank * logits.shape[1], temperature, entropy, backend)

    if calls == 1 and tp is None:
        return run(hidden, targets)
    chunks = zip(hidden.tensor_split(calls), targets.tensor_split(calls), strict=True)
    results = torch.cat([recomputed(run, *chunk, state=state) for chunk in chunks])
    return _combine(results[:count], tp) if tp else results


def _shard_statistics(logits: Tensor, targets: Tensor, temperature: float, entropy: bool, backend: str) -> Tensor:
    """Return for each token its target's logit (0 if another shard has it), the shard's log-sum-exp and entropy."""
    nearest = targets.clamp(0, logits.shape[1] - 1)
    within = token_logprobs(logits, nearest, temperature, entropy, backend)
    logit = logits.gather(1, nearest[:, None]).to(within.dtype) / temperature
    return torch.cat([logit * (nearest == targets)[:, None], logit - within[:, :1], within[:, 1:]], dim=1)


def _combine(statistics: Tensor, tp: Communicator) -> Tensor:
    """Turn the statistics of all the vocabulary's shards into the log-probs and entropies of the whole."""
    shards = gather_for_one_loss(statistics[None], [1] * tp.size, tp)
    logit, lse, entropy = shards[..., :1], shards[..., 1:2], shards[..., 2:]
    total = lse.logsumexp(0)
    log_share = lse - total
    return torch.cat([logit.sum(0) - total, (log_share.exp() * (entropy - log_share)).sum(0)], dim=1)

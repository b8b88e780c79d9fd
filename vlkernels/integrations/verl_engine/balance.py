"""The driver's part: once the trainer has balanced a batch, each group goes to one rank and one mini-batch."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from verl.utils.seqlen_balancing import log_seqlen_unbalance

from vlkernels.integrations.regroup import assign_groups
from vlkernels.integrations.verl_engine.engine import actor_shares


def order_by_groups(
    workers: Any,
    uids: Sequence[Any],
    prompt_lengths: Sequence[int],
    lengths: Sequence[int],
    mini_batch: int,
    metrics: dict[str, Any],
) -> list[int]:
    """The rows in the order to dispatch them. If the actor's `workers` share nothing, that is the present one."""
    if not workers.execute_func_rank_zero(actor_shares):
        return list(range(len(uids)))

    def dealt(rows: Sequence[int], parts: int) -> list[list[int]]:
        groups, shared, whole = ([column[row] for row in rows] for column in (uids, prompt_lengths, lengths))
        places = assign_groups(groups, shared, whole, parts, equal_rows=True)
        return [[rows[place] for place in part] for part in places]

    ranks = dealt(range(len(uids)), max(workers._dispatch_info["actor"]) + 1)
    metrics.update(log_seqlen_unbalance(list(lengths), ranks, "global_seqlen"))
    steps = len(uids) // mini_batch
    if not steps or len(ranks[0]) % steps:  # the worker will say what is wrong with the sizes
        steps = 1
    return [row for rows in ranks for step in dealt(rows, steps) for row in step]


def balancing_padded_batches(stock: Callable[..., None], mini_batch_of: Callable[[Any], int]) -> Callable[..., None]:
    """For the `_balance_batch` of a trainer that reorders a `DataProto` in place."""

    @wraps(stock)
    def balance(trainer: Any, batch: Any, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        stock(trainer, batch, metrics, *args, **kwargs)
        if "uid" in batch.non_tensor_batch:
            real, width = batch.batch["attention_mask"], batch.batch["responses"].shape[1]
            rows = batch.non_tensor_batch["uid"].tolist(), real[:, :-width].sum(1).tolist(), real.sum(1).tolist()
            batch.reorder(
                torch.tensor(order_by_groups(trainer.actor_rollout_wg, *rows, mini_batch_of(trainer), metrics))
            )

    return balance

"""The driver's part: once the trainer has balanced a batch, each mini-batch's groups go whole to one rank each.

Every row stays in its mini-batch, and keeps the weight that it has in the loss of its own micro-batch.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, wraps
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from verl.utils.seqlen_balancing import log_seqlen_unbalance

from vlkernels.training.schedule import assign_groups
from vlkernels.training.verl_engine.engine import Actor, sharing_actor
from vlkernels.training.verl_engine.origins import ORIGINS, origins_of
from vlkernels.training.verl_engine.trainer import logger


class Update(NamedTuple):
    """How a trainer's update will read the batch."""

    actor: Any  # its config
    mini_batch: int  # in rows, over all ranks
    sums_rows: bool  # whether a row has the same weight in any micro-batch


def regroup(
    trainer: Any,
    update: Update,
    uids: Sequence[Hashable],
    prompt_lengths: Sequence[int],
    lengths: Sequence[int],
    metrics: dict[str, Any],
) -> tuple[list[int], Tensor] | None:
    """Return the order in which to dispatch the rows and their column `ORIGINS`, or None if they must stay."""
    workers = trainer.actor_rollout_wg
    if (actor := workers.execute_func_rank_zero(sharing_actor)) is None:
        return None
    ranks = max(workers._dispatch_info["actor"]) + 1
    if len(uids) % update.mini_batch or update.mini_batch % ranks:  # the worker will say what is wrong with the sizes
        return None
    if ranks == 1 and not update.sums_rows:  # the rank has all the rows already, and its packs follow the groups
        return None
    if reason := _reason_to_stay(actor, update, len(uids), trainer.use_critic):
        if ranks > 1:
            _say_not_regrouped(reason)
        return None
    order = np.arange(len(uids)).reshape(ranks, len(uids) // update.mini_batch, -1)
    for step in range(order.shape[1]):
        rows = order[:, step].flatten().tolist()
        shared, whole = ([column[row] for row in rows] for column in (prompt_lengths, lengths))
        dealt = assign_groups([uids[row] for row in rows], shared, whole, ranks, equal_rows=True)
        order[:, step] = [[rows[place] for place in places] for places in dealt]
    by_rank = order.reshape(ranks, -1).tolist()
    metrics.update(log_seqlen_unbalance(list(lengths), by_rank, "global_seqlen"))
    return (flat := list(chain(*by_rank))), origins_of(flat, ranks)


def balancing_padded_batches(stock: Callable[..., None], update_of: Callable[[Any], Update]) -> Callable[..., None]:
    """Extend the `_balance_batch` of a trainer that reorders a `DataProto` in place."""

    @wraps(stock)
    def balance(trainer: Any, batch: Any, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        stock(trainer, batch, metrics, *args, **kwargs)
        if "uid" in batch.non_tensor_batch:
            real, width = batch.batch["attention_mask"], batch.batch["responses"].shape[1]
            rows = batch.non_tensor_batch["uid"].tolist(), real[:, :-width].sum(1).tolist(), real.sum(1).tolist()
            if regrouped := regroup(trainer, update_of(trainer), *rows, metrics):
                batch.reorder(torch.tensor(regrouped[0]))
                batch.batch[ORIGINS] = regrouped[1]

    return balance


def _reason_to_stay(actor: Actor, update: Update, rows: int, has_critic: bool) -> str | None:
    if has_critic:
        return "the critic trains on the same order"
    if update.actor.shuffle and rows > update.mini_batch:
        return "actor.shuffle draws the mini-batches on the workers"
    if not update.actor.use_dynamic_bsz and update.actor.ppo_micro_batch_size_per_gpu == 1:
        return None
    fix = "set use_dynamic_bsz=False and ppo_micro_batch_size_per_gpu=1"
    if actor.balances:
        return f"the MoE's balance loss depends on which rows meet in a micro-batch; {fix}"
    if actor.has_dropout and not update.sums_rows:
        return f"the loss depends on which rows meet in a micro-batch, and the model has dropout; {fix}"
    return None


@cache
def _say_not_regrouped(reason: str) -> None:
    logger.warning(f"vlkernels: a rank shares only among the rows that the trainer gives it, because {reason}")

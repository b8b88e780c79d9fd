"""The driver's part: once the trainer has balanced a batch, each mini-batch's groups go whole to one rank each.

Every row stays in its mini-batch, and keeps the weight that it has in the loss of its own micro-batch.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from verl.utils.seqlen_balancing import log_seqlen_unbalance

from vlkernels.frameworks.wrapping import Function, around
from vlkernels.training.schedule import RowInfo, dispatch
from vlkernels.training.verl_engine.engine import Actor, sharing_actor
from vlkernels.training.verl_engine.origins import ORIGINS, origins_of
from vlkernels.training.verl_engine.trainer import logger

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from verl import DataProto
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer

Metrics = dict[str, object]


class Update(NamedTuple):
    """How a trainer's update will read the batch."""

    actor: "DictConfig"
    mini_batch: int  # in rows, over all ranks
    sums_rows: bool  # whether a row has the same weight in any micro-batch


def regroup(
    trainer: "RayPPOTrainer",
    update: Update,
    uids: Sequence[Hashable],
    prompt_lengths: Sequence[int],
    lengths: Sequence[int],
    metrics: Metrics,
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
    # verl cuts the batch into a part for each rank, and each part into that rank's shares of the mini-batches.
    per_rank, per_step = len(uids) // ranks, update.mini_batch // ranks
    rows = [RowInfo(row % per_rank // per_step, uid, prompt_lengths[row], lengths[row]) for row, uid in enumerate(uids)]
    by_rank = dispatch(rows, ranks, equal_rows=True)
    metrics.update(log_seqlen_unbalance(list(lengths), by_rank, "global_seqlen"))
    order = list(chain(*by_rank))
    return order, origins_of(order, ranks)


def regroup_padded_batches(trainer_class: type, update_of: Callable[["RayPPOTrainer"], Update]) -> None:
    """Extend the `_balance_batch` of a trainer that reorders a `DataProto` in place. It has no hook there."""

    @around(trainer_class, "_balance_batch")
    def balance(
        stock: Function, trainer: "RayPPOTrainer", batch: "DataProto", metrics: Metrics, *args: object, **kwargs: object
    ) -> None:
        stock(trainer, batch, metrics, *args, **kwargs)
        if "uid" not in batch.non_tensor_batch:
            return
        mask, width = batch.batch["attention_mask"], batch.batch["responses"].shape[1]
        uids, prompt_lengths = batch.non_tensor_batch["uid"].tolist(), mask[:, :-width].sum(1).tolist()
        if regrouped := regroup(trainer, update_of(trainer), uids, prompt_lengths, mask.sum(1).tolist(), metrics):
            order, origins = regrouped
            batch.reorder(torch.tensor(order))
            batch.batch[ORIGINS] = origins


def _reason_to_stay(actor: Actor, update: Update, rows: int, has_critic: bool) -> str | None:
    if has_critic:
        return "the critic trains on the same order"
    if update.actor.shuffle and rows > update.mini_batch:
        return "actor.shuffle draws the mini-batches on the workers"
    if not update.actor.use_dynamic_bsz and update.actor.ppo_micro_batch_size_per_gpu == 1:
        return None
    fix = "set use_dynamic_bsz=False and ppo_micro_batch_size_per_gpu=1"
    if actor.has_balance_loss:
        return f"the MoE's balance loss depends on which rows meet in a micro-batch; {fix}"
    if actor.has_dropout and not update.sums_rows:
        return f"the loss depends on which rows meet in a micro-batch, and the model has dropout; {fix}"
    return None


@cache
def _say_not_regrouped(reason: str) -> None:
    logger.warning(f"vlkernels: a rank shares only among the rows that the trainer gives it, because {reason}")

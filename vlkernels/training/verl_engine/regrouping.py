"""The driver's part: once the trainer has balanced a batch, each mini-batch is dispatched again, by groups.

Every row stays in its mini-batch, and keeps the weight that it has in the loss of its own micro-batch.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.utils import need_teacher_policy
from verl.utils.seqlen_balancing import log_seqlen_unbalance

from vlkernels.frameworks.wrapping import Function, around
from vlkernels.training.dispatching import RowInfo, Rows, dispatch, slowest_ranks
from vlkernels.training.schedule import FORWARD_SHARE
from vlkernels.training.verl_engine.engine import Actor, sharing_actor
from vlkernels.training.verl_engine.losses import config_sums_rows
from vlkernels.training.verl_engine.origins import ORIGINS, origins_of
from vlkernels.training.verl_engine.trainer_info import logger

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from transfer_queue import KVBatchMeta
    from verl import DataProto
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

Metrics = dict[str, object]


class UpdateConfig(NamedTuple):
    """How a trainer's update will read the batch."""

    actor: "DictConfig"
    mini_batch: int  # in rows, over all ranks
    sums_rows: bool  # whether a row has the same weight in any micro-batch
    weighs_rows: bool  # whether a row's weight is known without the log-probs of the others

    @classmethod
    def of_verl(cls, trainer: "PPOTrainer | RayPPOTrainer") -> "UpdateConfig":
        config = trainer.config.actor_rollout_ref
        sums_rows = config_sums_rows(config.actor) and not need_teacher_policy(trainer.config)
        return cls(config.actor, config.actor.ppo_mini_batch_size * config.rollout.n, sums_rows, weighs_rows=sums_rows)


def _regroup(
    trainer: "PPOTrainer | RayPPOTrainer",
    update: UpdateConfig,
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
    by_rank = dispatch(rows, ranks, equal_rows=True, limits=actor.limits)
    if ranks > 1 and not _is_faster(rows, by_rank, actor, update):
        return None
    metrics.update(log_seqlen_unbalance(list(lengths), by_rank, "global_seqlen"))
    order = list(chain(*by_rank))
    return order, origins_of(order, ranks)


def regroup_queued_batch(
    stock: Function, trainer: "PPOTrainer", batch: "KVBatchMeta", metrics: Metrics, *args: object, **kwargs: object
) -> "KVBatchMeta":
    """Extend the `_balance_batch` of verl's default trainer, whose batch holds the keys of rows in TransferQueue."""
    import transfer_queue

    batch = stock(trainer, batch, metrics, *args, **kwargs)  # which also pads it
    uids = [key.rsplit("_", 2)[0] for key in batch.keys]
    prompt_lengths, lengths = ([tag.get(name, 0) for tag in batch.tags] for name in ("prompt_len", "seq_len"))
    if regrouped := _regroup(trainer, UpdateConfig.of_verl(trainer), uids, prompt_lengths, lengths, metrics):
        order, origins = regrouped
        batch.reorder(order)
        fields = TensorDict({ORIGINS: origins}, len(uids))
        transfer_queue.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=fields)
    return batch


def regroup_padded_batches(trainer_class: type, update_of: Callable[["RayPPOTrainer"], UpdateConfig]) -> None:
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
        if regrouped := _regroup(trainer, update_of(trainer), uids, prompt_lengths, mask.sum(1).tolist(), metrics):
            order, origins = regrouped
            batch.reorder(torch.tensor(order))
            batch.batch[ORIGINS] = origins


def _is_faster(rows: list[RowInfo], by_rank: list[Rows], actor: Actor, update: UpdateConfig) -> bool:
    """Compare the slowest ranks with those of verl's own order, in which no pack needs to run twice."""
    per_rank, size = len(by_rank[0]), update.actor.ppo_micro_batch_size_per_gpu
    scatters_groups = update.actor.use_dynamic_bsz or (size != 1 and not update.sums_rows)
    runs_twice = scatters_groups and not (update.weighs_rows and actor.may_weigh_rows)
    ours = sum(
        tokens * (1 + FORWARD_SHARE if runs_twice and tokens > actor.limits.max_tokens else 1)
        for tokens, _ in slowest_ranks(rows, by_rank, actor.limits)
    )
    stock = [[*range(start, start + per_rank)] for start in range(0, len(rows), per_rank)]
    return ours <= sum(unshared for _, unshared in slowest_ranks(rows, stock, actor.limits))


def _reason_to_stay(actor: Actor, update: UpdateConfig, rows: int, has_critic: bool) -> str | None:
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

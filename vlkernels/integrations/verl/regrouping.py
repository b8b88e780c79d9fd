"""Sending whole groups to each rank, in verl's own trainers."""

from typing import TYPE_CHECKING

from tensordict import TensorDict
from verl.trainer.ppo.utils import need_teacher_policy

from vlkernels.frameworks.wrapping import Function
from vlkernels.training.verl_engine.balance import Metrics, Update, regroup
from vlkernels.training.verl_engine.losses import config_sums_rows
from vlkernels.training.verl_engine.origins import ORIGINS

if TYPE_CHECKING:
    from transfer_queue import KVBatchMeta
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer


def balance_queued_batch(
    stock: Function, trainer: "PPOTrainer", batch: "KVBatchMeta", metrics: Metrics, *args: object, **kwargs: object
) -> "KVBatchMeta":
    """Extend `_balance_batch`, whose batch holds the keys of rows in TransferQueue."""
    import transfer_queue

    batch = stock(trainer, batch, metrics, *args, **kwargs)  # which also pads it
    uids = [key.rsplit("_", 2)[0] for key in batch.keys]
    prompt_lengths, lengths = ([tag.get(name, 0) for tag in batch.tags] for name in ("prompt_len", "seq_len"))
    if regrouped := regroup(trainer, update_of(trainer), uids, prompt_lengths, lengths, metrics):
        order, origins = regrouped
        batch.reorder(order)
        fields = TensorDict({ORIGINS: origins}, len(uids))
        transfer_queue.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=fields)
    return batch


def update_of(trainer: "PPOTrainer") -> Update:
    actor = trainer.config.actor_rollout_ref.actor
    return Update(actor, mini_batch_rows(trainer), config_sums_rows(actor) and not need_teacher_policy(trainer.config))


def mini_batch_rows(trainer: "PPOTrainer") -> int:
    """Count a mini-batch's rows over all ranks."""
    config = trainer.config.actor_rollout_ref
    return config.actor.ppo_mini_batch_size * config.rollout.n

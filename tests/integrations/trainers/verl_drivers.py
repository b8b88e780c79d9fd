"""verl's trainers without Ray. Every rank is also the driver."""

from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist
import transfer_queue
from hydra import compose, initialize_config_module

GROUP = 16


def driver(kind, *overrides):
    """Make verl's trainer with its default config, and this rank for its worker group."""
    trainer = object.__new__(kind)
    with initialize_config_module("verl.trainer.config", version_base=None):
        trainer.config = compose("ppo_trainer", [f"actor_rollout_ref.rollout.n={GROUP}", *overrides])
    trainer.use_critic, trainer.use_teacher_policy, trainer.global_steps = False, False, 1
    trainer.tokenizer = SimpleNamespace(eos_token_id=0)
    trainer.actor_rollout_wg = SimpleNamespace(
        _dispatch_info={"actor": list(range(dist.get_world_size()))}, execute_func_rank_zero=lambda ask: ask()
    )
    return trainer


def queued(rows):
    keys = [f"{row['uid']}_{index}_0" for index, row in enumerate(rows)]
    tags = [{"prompt_len": len(row["prompts"]), "seq_len": len(row["input_ids"])} for row in rows]
    return transfer_queue.KVBatchMeta(partition_id="train", keys=keys, tags=tags)


def balanced(trainer, rows):
    """Return the rows in the order of dispatch, with whatever the trainer's balancing has put in the queue."""
    batch = queued(rows)
    stored = dict(zip(batch.keys, map(dict, rows), strict=True))

    def put(keys, partition_id, fields):
        for key, row in zip(keys, fields, strict=True):
            stored[key].update(row)

    with mock.patch.object(transfer_queue, "kv_batch_put", put):
        return [stored[key] for key in trainer._balance_batch(batch, {}).keys]

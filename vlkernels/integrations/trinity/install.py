"""The plugin. Trinity's launcher, explorer and buffer load it too, but it changes only the trainer."""

from functools import cache
from typing import Any

from wrapt import register_post_import_hook

from vlkernels.frameworks.requirements import require_stack
from vlkernels.integrations.trinity import stack
from vlkernels.training.verl_engine import ENGINE_HOOKS
from vlkernels.training.verl_engine.trainer import check_variables


@cache
def install() -> None:
    require_stack("trinity")
    check_variables()
    register_post_import_hook(_trainer, stack.TRAINER)


def _trainer(module: Any) -> None:
    stack.TRINITY.check(*stack.HOOKS)
    stack.VERL.check(*ENGINE_HOOKS)
    from vlkernels.integrations.trinity.worker import SharingWorker
    from vlkernels.training.verl_engine.balance import Update, balancing_padded_batches

    def update_of(trainer: Any) -> Update:
        """Trinity's loss is a sum of the means of its micro-batches."""
        return Update(trainer.config.actor, trainer.config.actor.ppo_mini_batch_size, sums_rows=False)

    module.VERLTrainer._balance_batch = balancing_padded_batches(module.VERLTrainer._balance_batch, update_of)
    module.TrinityActorRolloutRefWorker = SharingWorker

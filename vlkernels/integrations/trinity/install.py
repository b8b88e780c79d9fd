"""The plugin. Trinity's launcher, explorer and buffer load it too, but it changes only the trainer."""

from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

from wrapt import register_post_import_hook

from vlkernels.frameworks import environment, hooks
from vlkernels.frameworks.requirements import TRINITY, TRINITY_VERL, require_packages

if TYPE_CHECKING:
    from trinity.trainer.verl.trainer import VERLTrainer


@cache
def install() -> None:
    require_packages("trinity")
    environment.validate()
    register_post_import_hook(_trainer, hooks.TRINITY_TRAINER)


def _trainer(module: ModuleType) -> None:
    TRINITY.check(*hooks.TRINITY_HOOKS)
    TRINITY_VERL.check(*hooks.VERL_ENGINE_HOOKS)
    from trinity.trainer.verl.losses import build_trinity_loss

    from vlkernels.integrations.trinity.losses import aggregation_of
    from vlkernels.integrations.trinity.worker import SharingWorker
    from vlkernels.training.verl_engine.regrouping import UpdateConfig, regroup_padded_batches

    def update_of(trainer: "VERLTrainer") -> UpdateConfig:
        """Describe the update, whose loss is a sum of the means of its micro-batches."""
        actor, is_known = trainer.config.actor, aggregation_of(build_trinity_loss(trainer.algorithm_config)) is not None
        return UpdateConfig(actor, actor.ppo_mini_batch_size, sums_rows=False, weighs_rows=is_known)

    regroup_padded_batches(module.VERLTrainer, update_of)
    vars(module)["TrinityActorRolloutRefWorker"] = SharingWorker  # the trainer names this class, and has no hook

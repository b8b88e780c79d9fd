"""Each part is installed when verl imports the module that it belongs to.

The launcher, the driver, the agent loops, the workers and the rollout servers all load the plugin, and each imports
only some of these. Not all of them can import Megatron.
"""

import os
from collections.abc import Callable
from functools import cache, partial, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from vlkernels.integrations.verl import stack
from vlkernels.training.verl_engine.trainer import Trainer, check_variables

if TYPE_CHECKING:
    from vlkernels.training.verl_engine.balance import Update

_TRAINER = Trainer(
    "verl",
    stack.VERL,
    use_fsdp2="pass actor_rollout_ref.actor.strategy=fsdp2 and actor_rollout_ref.ref.strategy=fsdp2",
    use_bridge="pass actor_rollout_ref.actor.megatron.vanilla_mbridge=False",
    keep_groups=(
        "keep actor_rollout_ref.actor.shuffle=False and trainer.balance_batch=True, and give each data-parallel rank "
        "a prompt: raise ppo_mini_batch_size or the context-parallel size"
    ),
)
_warn_if_untested = cache(stack.VERL.warn_if_untested)


def install() -> None:
    check_variables()
    parts = {
        stack.ENGINES: _engines,
        stack.WORKERS: _workers,
        stack.TRAINER: _trainer,
        stack.LEGACY_TRAINER: _legacy_trainer,
        stack.AGENT_LOOP: _agent_loop,
        stack.LAUNCHER: _launcher,
    }
    for name, part in parts.items():
        register_post_import_hook(partial(_install_part, part, stack.HOOKS.get(name, ())), name)


def _install_part(part: Callable[[Any], None], hooks: tuple[str, ...], module: ModuleType) -> None:
    try:
        stack.VERL.require(*hooks)
        part(module)
    except ImportError as error:  # verl takes that for an optional package that is not there, and goes on
        raise RuntimeError(str(error)) from error
    _warn_if_untested()


def _engines(module: Any) -> None:
    from vlkernels.integrations.verl import on_policy, stored_media
    from vlkernels.training.verl_engine import registry

    registry.install(_TRAINER)
    on_policy.install_in_engines(module.BaseEngine)
    stored_media.install_in_engines(module.BaseEngine)


def _workers(module: Any) -> None:
    from vlkernels.training.verl_engine import settings

    stock = module.ActorRolloutRefWorker.__init__

    @wraps(stock)
    def init(worker: Any, *args: Any, **kwargs: Any) -> None:
        stock(worker, *args, **kwargs)
        settings.read_worker(worker)

    module.ActorRolloutRefWorker.__init__ = init


def _trainer(module: Any) -> None:
    import transfer_queue
    from tensordict import TensorDict

    from vlkernels.integrations.verl import agent_loop, on_policy
    from vlkernels.training.verl_engine.balance import regroup
    from vlkernels.training.verl_engine.origins import ORIGINS

    stock = module.PPOTrainer._balance_batch

    @wraps(stock)
    def balance(trainer: Any, batch: Any, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        batch = stock(trainer, batch, metrics, *args, **kwargs)  # which also pads it
        uids = [key.rsplit("_", 2)[0] for key in batch.keys]
        shared, whole = ([tag.get(name, 0) for tag in batch.tags] for name in ("prompt_len", "seq_len"))
        if regrouped := regroup(trainer, _update_of(trainer), uids, shared, whole, metrics):
            batch.reorder(regrouped[0])
            fields = TensorDict({ORIGINS: regrouped[1]}, len(uids))
            transfer_queue.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=fields)
        return batch

    module.PPOTrainer._balance_batch = balance
    on_policy.install_in_trainer(module.PPOTrainer, _mini_batch)
    agent_loop.install_in_trainer(module.PPOTrainer)


def _legacy_trainer(module: Any) -> None:
    from vlkernels.integrations.verl import agent_loop
    from vlkernels.training.verl_engine.balance import balancing_padded_batches

    module.RayPPOTrainer._balance_batch = balancing_padded_batches(module.RayPPOTrainer._balance_batch, _update_of)
    agent_loop.install_in_trainer(module.RayPPOTrainer)


def _agent_loop(module: Any) -> None:
    from vlkernels.integrations.verl import agent_loop

    agent_loop.install(module.AgentLoopBase, module.AgentLoopWorker)
    agent_loop.install_in_manager(module.AgentLoopManager)


def _launcher(module: Any) -> None:
    """The workers of a Ray cluster that is already running do not have the launching shell's variables."""
    stock = module.get_ppo_ray_runtime_env

    @wraps(stock)
    def runtime_env(*args: Any, **kwargs: Any) -> dict[str, Any]:
        settings = stock(*args, **kwargs)
        settings["env_vars"] |= {name: value for name, value in os.environ.items() if name.startswith("VLKERNELS_")}
        return settings

    module.get_ppo_ray_runtime_env = runtime_env


def _update_of(trainer: Any) -> "Update":
    from verl.trainer.ppo.utils import need_teacher_policy

    from vlkernels.training.verl_engine.balance import Update
    from vlkernels.training.verl_engine.losses import config_sums_rows

    actor = trainer.config.actor_rollout_ref.actor
    return Update(actor, _mini_batch(trainer), config_sums_rows(actor) and not need_teacher_policy(trainer.config))


def _mini_batch(trainer: Any) -> int:
    """In rows, over all ranks."""
    config = trainer.config.actor_rollout_ref
    return config.actor.ppo_mini_batch_size * config.rollout.n

"""The plugin, of which each part is installed when verl imports the module that it belongs to.

The launcher, the driver, the agent loops, the workers and the rollout servers all load the plugin, and each imports
only some of these modules. Not all of them can import Megatron.

The parts wrap verl's classes. Its hooks for a trainer (`register_trainer`), for agent loops
(`agent_loop_manager_class`) and for Ray's variables (`ray_kwargs`) would each cost the user another switch, and its
workers have none.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from vlkernels.frameworks import environment, hooks
from vlkernels.frameworks.requirements import VERL
from vlkernels.frameworks.wrapping import Function, around
from vlkernels.training.verl_engine.trainer_info import TrainerInfo

if TYPE_CHECKING:
    from verl.workers.engine_workers import ActorRolloutRefWorker

_FIXES = {
    "use_fsdp2": "pass actor_rollout_ref.actor.strategy=fsdp2 and actor_rollout_ref.ref.strategy=fsdp2",
    "use_bridge": "pass actor_rollout_ref.actor.megatron.vanilla_mbridge=False",
    "keep_groups": (
        "keep actor_rollout_ref.actor.shuffle=False and trainer.balance_batch=True, and give each data-parallel rank "
        "a prompt: raise ppo_mini_batch_size or the context-parallel size"
    ),
}
_warn_if_untested = cache(VERL.warn_if_untested)


def install() -> None:
    environment.validate()
    parts = {
        hooks.VERL_ENGINES: _engines,
        hooks.VERL_WORKERS: _workers,
        hooks.VERL_TRAINER: _trainer,
        hooks.VERL_LEGACY_TRAINER: _legacy_trainer,
        hooks.VERL_AGENT_LOOP: _agent_loop,
        hooks.VERL_LAUNCHER: _launcher,
    }
    for name, part in parts.items():
        register_post_import_hook(partial(_install_part, part), name)


def _install_part(part: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        VERL.require(*hooks.VERL_HOOKS[module.__name__])
        part(module)
    except ImportError as error:  # verl takes that for an optional package that is not there, and goes on
        raise RuntimeError(str(error)) from error
    _warn_if_untested()


def _engines(module: ModuleType) -> None:
    from vlkernels.integrations.verl import on_policy, stored_media
    from vlkernels.training.verl_engine.install import install_engines
    from vlkernels.training.verl_engine.losses import verl_row_weights

    install_engines(TrainerInfo("verl", VERL, row_weights=verl_row_weights, **_FIXES))
    on_policy.install_in_engines(module.BaseEngine)
    stored_media.install_in_engines(module.BaseEngine)


def _workers(module: ModuleType) -> None:
    from vlkernels.training.verl_engine import unsupported

    @around(module.ActorRolloutRefWorker, "__init__")
    def init(stock: Function, worker: "ActorRolloutRefWorker", /, *args: object, **kwargs: object) -> None:
        stock(worker, *args, **kwargs)
        unsupported.read_worker(worker)


def _trainer(module: ModuleType) -> None:
    from vlkernels.integrations.verl import agent_loop, on_policy
    from vlkernels.training.verl_engine.regrouping import regroup_queued_batch

    around(module.PPOTrainer, "_balance_batch")(regroup_queued_batch)
    on_policy.install_in_trainer(module.PPOTrainer)
    agent_loop.install_in_trainer(module.PPOTrainer)


def _legacy_trainer(module: ModuleType) -> None:
    from vlkernels.integrations.verl import agent_loop
    from vlkernels.training.verl_engine.regrouping import UpdateConfig, regroup_padded_batches

    regroup_padded_batches(module.RayPPOTrainer, UpdateConfig.of_verl)
    agent_loop.install_in_trainer(module.RayPPOTrainer)


def _agent_loop(module: ModuleType) -> None:
    from vlkernels.integrations.verl import agent_loop

    agent_loop.install(module.AgentLoopBase, module.AgentLoopWorker)
    agent_loop.install_in_manager(module.AgentLoopManager)


def _launcher(module: ModuleType) -> None:
    """Pass our variables on, since the workers of a Ray cluster that is already running do not have the shell's."""

    @around(module, "get_ppo_ray_runtime_env")
    def runtime_env(stock: Function, *args: object, **kwargs: object) -> dict[str, Any]:
        settings = stock(*args, **kwargs)
        settings["env_vars"] |= {name: value for name, value in os.environ.items() if name.startswith("VLKERNELS_")}
        return settings

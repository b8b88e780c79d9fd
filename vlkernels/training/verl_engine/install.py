"""Putting our engines where verl would build its own.

`EngineRegistry.register` refuses a second engine for a strategy, and a new strategy would cost the user a second
switch. So this wraps `EngineRegistry.new`.
"""

import torch.distributed as dist
from verl.workers.engine.base import BaseEngine, EngineRegistry

from vlkernels.frameworks.hooks import VERL_MEGATRON_HOOKS
from vlkernels.training.verl_engine.trainer_info import TrainerInfo, say_not_shared


def install_engines(trainer: TrainerInfo) -> None:
    """Install in a worker's process, once `VERL_ENGINE_HOOKS` have been checked. A second call changes nothing."""
    if hasattr(EngineRegistry, "vlkernels_trainer"):
        return
    stock = EngineRegistry.new

    def new(model_type: str, backend: str, *args: object, **kwargs: object) -> BaseEngine:
        ours = _shared_engine(EngineRegistry.get_engine_cls(model_type, backend), backend, trainer)
        return ours(trainer, *args, **kwargs) if ours else stock(model_type, backend, *args, **kwargs)

    EngineRegistry.new, EngineRegistry.vlkernels_trainer = staticmethod(new), trainer


def _shared_engine(stock: type, backend: str, trainer: TrainerInfo) -> type[BaseEngine] | None:
    """Choose our subclass of `stock`. There is none for a critic's engine, or a user's or a vendor's."""
    name = stock.__name__ if stock.__module__.startswith("verl.") else f"{stock.__module__}.{stock.__name__}"
    if name == "FSDPEngineWithLMHead" and backend == "fsdp2":
        from vlkernels.training.verl_engine.fsdp import SharedFSDPEngine

        return SharedFSDPEngine
    if name == "MegatronEngineWithLMHead":
        trainer.verl.require(*VERL_MEGATRON_HOOKS)
        from vlkernels.training.verl_engine.megatron import SharedMegatronEngine

        return SharedMegatronEngine
    if "ValueHead" not in name and dist.get_rank() == 0:
        engine = "FSDP1" if name == "FSDPEngineWithLMHead" else name
        say_not_shared(f"the engine is {engine}; {trainer.use_fsdp2}")
    return None

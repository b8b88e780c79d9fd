"""Putting our engines where verl would build its own."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from verl.workers.engine.base import EngineRegistry

from vlkernels.training.verl_engine import MEGATRON_HOOKS
from vlkernels.training.verl_engine.trainer import Trainer, say_not_shared


def install(trainer: Trainer) -> None:
    """In a worker's process, once `ENGINE_HOOKS` have been checked. A second call changes nothing."""
    if hasattr(EngineRegistry, "vlkernels_trainer"):
        return
    stock: Callable[..., Any] = EngineRegistry.new

    def new(model_type: str, backend: str, *args: Any, **kwargs: Any) -> Any:
        ours = _ours(EngineRegistry.get_engine_cls(model_type, backend), backend, trainer)
        return ours(trainer, *args, **kwargs) if ours else stock(model_type, backend, *args, **kwargs)

    EngineRegistry.new, EngineRegistry.vlkernels_trainer = staticmethod(new), trainer


def _ours(stock: type, backend: str, trainer: Trainer) -> Any:
    """An engine that a user or a vendor has registered stays theirs, and so does a critic's."""
    name = stock.__name__ if stock.__module__.startswith("verl.") else f"{stock.__module__}.{stock.__name__}"
    if name == "FSDPEngineWithLMHead" and backend == "fsdp2":
        from vlkernels.training.verl_engine.fsdp import SharedFSDPEngine

        return SharedFSDPEngine
    if name == "MegatronEngineWithLMHead":
        trainer.verl.require(*MEGATRON_HOOKS)
        from vlkernels.training.verl_engine.megatron import SharedMegatronEngine

        return SharedMegatronEngine
    if "ValueHead" not in name and dist.get_rank() == 0:
        engine = "FSDP1" if name == "FSDPEngineWithLMHead" else name
        say_not_shared(f"the engine is {engine}; {trainer.use_fsdp2}")
    return None

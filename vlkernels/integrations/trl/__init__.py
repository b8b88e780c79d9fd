"""TRL's GRPO trainer on videos, with each prompt run once. Importing this package imports neither TRL nor torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vlkernels.integrations.trl.trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]


def __getattr__(name: str) -> type:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vlkernels.frameworks.requirements import require_packages

    require_packages("trl")
    from vlkernels.integrations.trl import trainer

    return getattr(trainer, name)

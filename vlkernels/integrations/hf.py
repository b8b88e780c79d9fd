"""The driver for Hugging Face Transformers. Its other functions are offered at the top of `vlkernels`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from vlkernels.runtime.settings import Settings
    from vlkernels.runtime.tower import TowerWork

__all__ = ["chunked_tower"]


def chunked_tower(visual: Any, settings: "Settings") -> "Callable[[TowerWork], Sequence[Tensor]]":
    """For a model of another library that holds Transformers' vision tower: what `Job.encode` takes.

    The tower is patched in place, so its stock call runs in chunks too. The result calls
    `visual(vlk_work=work)`, which also serves a copy or a wrapper that PEFT makes later.
    """
    from vlkernels.backends.transformers.tuned import tower

    return tower.patch_tower(visual, settings)

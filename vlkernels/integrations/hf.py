"""A public name for Hugging Face Transformers. The others are at the top of `vlkernels`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, nn

    from vlkernels.runtime.settings import Settings
    from vlkernels.runtime.tower import TowerWork

__all__ = ["chunked_tower"]


def chunked_tower(visual: "nn.Module", settings: "Settings") -> "Callable[[TowerWork], Sequence[Tensor]]":
    """Return what `Job.encode` takes, for a model of another library that holds Transformers' vision tower.

    The tower is patched in place, so its stock call runs in chunks too. The result calls
    `visual(vlk_work=work)`, which also works for a copy or a wrapper that PEFT makes later.
    """
    from vlkernels.backends.transformers.tuned import tower

    return tower.patch_tower(visual, settings)

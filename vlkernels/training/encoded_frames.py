"""Running a frozen tower once for each clip."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vlkernels.backends.selection import backend_of
from vlkernels.frameworks import environment
from vlkernels.runtime.reuse import FeatureStore
from vlkernels.runtime.tower_state import is_frozen

_DEFAULT_BYTES = 8 * 2**30  # six 180-frame videos of the 8B model, times the ranks that share each


class EncodedFrames(FeatureStore):
    """Make one for a run. At each new generation call `next_generation()`, or `clear()`, on all ranks alike.

    A clip is found again by its pixels and by the tower's values. So it is found when the trainer sends it anew, when
    the weights have been offloaded, and by a reference with an equal tower. A tower that has changed finds nothing.

    Args:
        most_bytes: of CPU memory on each rank. By default `VLKERNELS_ENCODED_GIB`, or 8 GiB. The tower runs for
            the clips that do not fit in every pass.
    """

    def __init__(self, most_bytes: int | None = None) -> None:
        most_bytes = environment.encoded_frames() if most_bytes is None else most_bytes
        super().__init__(_DEFAULT_BYTES if most_bytes is None else most_bytes)

    def serving(self, *models: Any) -> AbstractContextManager[None]:
        """Inside, every packed call uses and fills the store, unless one of `models` trains its tower."""
        towers = [backend_of(model).tower for model in models if model is not None]
        is_of_use = self.most_bytes and all(tower is not None and is_frozen(tower) for tower in towers)
        return self.active() if is_of_use else nullcontext()

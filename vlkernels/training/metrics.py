"""What an optimizer step saved and where its time went, over all ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.objects import all_gather_objects

COUNTS = ("tokens_saved", "frames", "decoded_frames", "skipped_rows")  # summed over the ranks
SECONDS = ("video_wait_seconds", "sampling_seconds", "update_seconds")  # the slowest rank's


class StepMetrics:
    """One rank's tallies since the last `collect`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._values = dict.fromkeys((*COUNTS, *SECONDS), 0.0)

    def add(self, name: str, value: float) -> None:
        self._values[name] += value

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Add the block's seconds, with those of the work that it has queued on the device."""
        started = perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.add(name, perf_counter() - started)

    def collect(self, world: Communicator | None) -> dict[str, float]:
        """Return the metrics of all ranks, under the names that are logged, and start again from zero."""
        everyone, self._values = all_gather_objects(self._values, world), dict.fromkeys(self._values, 0.0)
        totals = {name: sum(theirs[name] for theirs in everyone) for name in COUNTS}
        totals |= {name: max(theirs[name] for theirs in everyone) for name in SECONDS}
        return {f"vlkernels/{name}": value for name, value in totals.items()}

"""Moving rows between processes, and cutting micro-batches from the rows that arrive."""

import pickle
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vlkernels.distributed.communicator import Communicator
from vlkernels.layout.transfers import to_numpy
from vlkernels.packing.clips import Clip
from vlkernels.packing.sample import Sample
from vlkernels.training.schedule import rows_by_key


class Parcels:
    """Rows' media in a form that pickles each distinct clip once, and that `SampleStore.read` takes."""

    def __init__(self) -> None:
        self._pixels: dict[Clip, Tensor] = {}

    def media_of(self, sample: Sample) -> dict[str, Any]:
        media: dict[str, Any] = {}
        kinds = (
            (sample.images, "pixel_values", "image_grid_thw"),
            (sample.videos, "pixel_values_videos", "video_grid_thw"),
        )
        for clips, pixels, grids in kinds:
            if clips:
                media |= {pixels: list(map(self._alone, clips)), grids: torch.tensor([clip.grid for clip in clips])}
        return media

    def _alone(self, clip: Clip) -> Tensor:
        """A view would be pickled with all of its storage."""
        if clip not in self._pixels:
            is_part = clip.pixels.untyped_storage().nbytes() > clip.pixels.nbytes
            self._pixels[clip] = clip.pixels.clone() if is_part else clip.pixels
        return self._pixels[clip]


def all_gather_objects(value: Any, comm: Communicator) -> list[Any]:
    """Return every rank's `value`, in rank order."""
    values: list[Any] = [None] * comm.size
    dist.all_gather_object(values, value, comm.group)
    return values


def all_to_all_objects(payloads: Sequence[Any], comm: Communicator) -> list[Any]:
    """Send `payloads[r]` to rank r, and return what each rank sent here, in rank order."""
    parts = [torch.frombuffer(bytearray(pickle.dumps(one)), dtype=torch.uint8).to(comm.device) for one in payloads]
    sizes = [theirs[comm.rank] for theirs in all_gather_objects([len(part) for part in parts], comm)]
    return [pickle.loads(to_numpy(part).data) for part in comm.swap(parts, sizes).split(sizes)]


def micro_batches_within(groups: Sequence[Hashable], sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Rows whose `sizes` sum to at most `capacity`, or one row. Each has whole groups, or a part of only one.

    So no micro-batch ties a large group to another, and small groups still fill a pack together. The rows that
    meet are not the trainer's, so this is only for a loss that is a sum over rows.
    """
    batches: list[list[int]] = []
    room = 0
    for rows in rows_by_key(groups):
        total = sum(sizes[row] for row in rows)
        if total > room:
            room = 0
        for row in rows:
            if sizes[row] > room:
                batches.append([])
                room = capacity
            batches[-1].append(row)
            room -= sizes[row]
        if total > capacity:
            room = 0
    return batches

"""For an adapter that moves rows between processes, and so must cut the trainer's micro-batches anew."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from vlkernels.packing.clips import Clip
from vlkernels.packing.sample import Sample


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


def micro_batches_within(groups: Sequence[Hashable], sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Rows whose `sizes` sum to at most `capacity`, or one row. Each has whole groups, or a part of only one.

    So no micro-batch ties a large group to another, and small groups still fill a pack together.
    """
    members: dict[Hashable, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    batches: list[list[int]] = []
    room = 0
    for rows in members.values():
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

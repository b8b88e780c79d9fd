"""ms-swift's samples as token ids and shared clips, with each distinct video kept once, as uint8."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
import torch

from vlkernels.families import architecture_of
from vlkernels.packing.clips import Clip, ClipSet, read_clips, read_integers
from vlkernels.packing.processors import FramesProcessor, kept_pixels
from vlkernels.packing.sample import Sample

_IGNORED_LABEL = -100


@contextmanager
def replaced(holder: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(holder, name) for name in values}
    vars(holder).update(values)
    try:
        yield
    finally:
        vars(holder).update(before)


class Media:
    """The videos and images of one generation batch. Only the clips that its samples hold outlive it."""

    def __init__(self, template: Any, dtype: torch.dtype) -> None:
        self.template = copy(template)  # the engine has a copy of its own
        self.template.max_length = None
        self._clips, self._dtype = ClipSet(architecture_of(template.config).geometry), dtype
        if self._clips.geometry:
            self.template.processor = FramesProcessor(template.processor, dtype)

    def read(self, encoded: Mapping[str, Any]) -> Sample:
        ids, labels = np.array(encoded["input_ids"], dtype=np.int64), np.array(encoded["labels"])
        types, images = encoded.get("mm_token_type_ids"), encoded.get("pixel_values")
        rows = None if images is None else kept_pixels(images, self._dtype)
        videos = zip(encoded.get("pixel_values_videos", ()), encoded.get("video_grid_thw", ()), strict=True)
        return Sample(
            ids,
            np.zeros_like(ids) if types is None else read_integers(types, "mm_token_type_ids").ravel(),
            np.flatnonzero(labels[1:] != _IGNORED_LABEL) + 1,
            [] if rows is None else self._read_clips(rows, encoded["image_grid_thw"], "image"),
            [clip for pixels, grid in videos for clip in self._read_clips(pixels, grid[None], "video")],
        )

    def _read_clips(self, pixels: torch.Tensor, grids: torch.Tensor, kind: str) -> list[Clip]:
        clips = read_clips(pixels, grids, self._clips.geometry, f"the {kind} pixels", f"{kind}_grid_thw")
        return [self._clips.first_like(clip) for clip in clips]

"""The images and videos of sequences that are sent to another process."""

import torch
from torch import Tensor

from vlkernels.packing.clips import SECONDS, Clip, as_given
from vlkernels.packing.sample import Sample

Media = dict[str, Tensor | list[Tensor] | list[Tensor | float]]


class MediaPayloads:
    """Puts samples' media in a form that pickles each distinct clip once, and that `SampleStore.read` takes."""

    def __init__(self) -> None:
        self._pixels: dict[Clip, Tensor] = {}

    def media_of(self, sample: Sample) -> Media:
        media: Media = {}
        kinds = (
            (sample.images, "pixel_values", "image_grid_thw"),
            (sample.videos, "pixel_values_videos", "video_grid_thw"),
        )
        for clips, pixels, grids in kinds:
            if clips:
                media[pixels] = [self._pixels_of(clip) for clip in clips]
                media[grids] = torch.tensor([clip.grid for clip in clips])
        if sample.prompt.seconds:
            media[SECONDS] = [as_given(seconds) for seconds in sample.prompt.seconds]
        return media

    def _pixels_of(self, clip: Clip) -> Tensor:
        """Copy a view, which would be pickled with all of its storage."""
        if clip not in self._pixels:
            is_part = clip.pixels.untyped_storage().nbytes() > clip.pixels.nbytes
            self._pixels[clip] = clip.pixels.clone() if is_part else clip.pixels
        return self._pixels[clip]

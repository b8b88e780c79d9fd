"""ms-swift's samples as token ids and shared clips, with each distinct video kept once, as uint8."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np
import torch

from vlkernels.layout.spans import Ints
from vlkernels.packing.clips import Clip, geometry_of, read_clips, read_integers
from vlkernels.packing.frames import Frames
from vlkernels.packing.processors import check_processor

_IGNORED_LABEL = -100
# With any other keyword, or unusual settings, the processor makes the patch rows itself.
_TEMPLATE_KEYWORDS = {"text", "return_tensors", "do_resize", "do_sample_frames", "video_metadata"}


@dataclass(frozen=True)
class Sample:
    ids: Ints
    types: Ints  # 1 on image placeholders, 2 on video ones
    scored: Ints  # the places of the tokens that the loss covers
    images: list[Clip]
    videos: list[Clip]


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
        self.template.processor = _FramesProcessor(template.processor, dtype)
        self._geometry, self._dtype = geometry_of(template.config.vision_config), dtype
        self._clips: dict[bytes, list[Clip]] = {}

    def read(self, encoded: Mapping[str, Any]) -> Sample:
        ids, labels = np.array(encoded["input_ids"], dtype=np.int64), np.array(encoded["labels"])
        types, images = encoded.get("mm_token_type_ids"), encoded.get("pixel_values")
        videos = zip(encoded.get("pixel_values_videos", ()), encoded.get("video_grid_thw", ()), strict=True)
        return Sample(
            ids,
            np.zeros_like(ids) if types is None else read_integers(types, "mm_token_type_ids").ravel(),
            np.flatnonzero(labels[1:] != _IGNORED_LABEL) + 1,
            [] if images is None else self._read_clips(_kept(images, self._dtype), encoded["image_grid_thw"], "image"),
            [clip for pixels, grid in videos for clip in self._read_clips(pixels, grid[None], "video")],
        )

    def _read_clips(self, pixels: torch.Tensor, grids: torch.Tensor, kind: str) -> list[Clip]:
        clips = read_clips(pixels, grids, self._geometry, f"the {kind} pixels", f"{kind}_grid_thw")
        return [self._first_like(clip) for clip in clips]

    def _first_like(self, clip: Clip) -> Clip:
        known = self._clips.setdefault(clip.fingerprint, [])
        if (first := next(filter(clip.same_as, known), None)) is None:
            known.append(first := clip)
        return first


class _FramesProcessor:
    """A processor whose `pixel_values_videos` is a list of the decoded frames. It answers a repeat from memory."""

    def __init__(self, processor: Any, dtype: torch.dtype) -> None:
        self._processor, self._dtype = processor, dtype
        self._outputs: dict[Any, tuple[Any, dict[str, Any]]] = {}
        self._lock = Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._processor, name)

    def __call__(self, *, videos: list[Any], **kwargs: Any) -> dict[str, Any]:
        key = (*map(id, videos), repr(kwargs))
        with self._lock, torch.inference_mode(False):
            if key not in self._outputs:  # the videos are held, so that their ids stay theirs
                self._outputs[key] = list(videos), self._process(videos, kwargs)
        return dict(self._outputs[key][1])

    def _process(self, videos: list[torch.Tensor], kwargs: dict[str, Any]) -> dict[str, Any]:
        settings = self._processor.video_processor
        if kwargs.keys() <= _TEMPLATE_KEYWORDS and _is_as_published(self._processor):
            shapes = [frames.to("meta") for frames in videos]  # the ids and grids need no pixel
            output = dict(self._processor(videos=shapes, do_rescale=False, do_normalize=False, **kwargs))
            mean, std = (np.broadcast_to(values, 3).tolist() for values in (settings.image_mean, settings.image_std))
            return output | {"pixel_values_videos": [Frames.of(frames, mean, std) for frames in videos]}
        output = dict(self._processor(videos=videos, **kwargs))
        rows = _kept(output["pixel_values_videos"], self._dtype)
        return output | {"pixel_values_videos": rows.split(output["video_grid_thw"].prod(1).tolist())}


def _is_as_published(processor: Any) -> bool:
    try:
        check_processor(processor)
    except (TypeError, ValueError):
        return False
    return True


def _kept(pixels: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the dtype that the tower would cast them to, and fit for autograd: ms-swift encodes in inference mode."""
    with torch.inference_mode(False):
        return pixels.to(dtype, copy=pixels.is_inference())

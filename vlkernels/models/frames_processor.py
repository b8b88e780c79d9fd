"""A stand-in for a tuned family's processor, for a trainer that calls the processor itself."""

from collections.abc import Callable, Mapping
from threading import Lock
from typing import Any

import torch
from transformers import ProcessorMixin

from vlkernels.models.patch_grids import frames_of
from vlkernels.models.processors import keeps_frames
from vlkernels.packing.clips import kept_pixels

# With any other keyword, or unusual settings, the processor makes the patch rows itself.
_PLAIN_KEYWORDS = {"text", "return_tensors", "do_resize", "do_sample_frames", "video_metadata"}


class _FramesCall:
    """Calls a processor, or its video processor, for a `pixel_values_videos` that is a list of the decoded frames."""

    def __init__(self, processor: ProcessorMixin, called: Callable[..., Mapping[str, Any]], dtype: torch.dtype) -> None:
        self._processor, self._called, self._dtype = processor, called, dtype
        self._outputs: dict[tuple[object, ...], tuple[list[torch.Tensor], dict[str, Any]]] = {}
        self._lock = Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._called, name)

    def __call__(self, *, videos: list[torch.Tensor], **kwargs: object) -> dict[str, Any]:
        key = (*map(id, videos), repr(kwargs))
        with self._lock, torch.inference_mode(False):
            if key not in self._outputs:  # the videos are held, so that their ids stay theirs
                self._outputs[key] = list(videos), self._process(videos, kwargs)
        return dict(self._outputs[key][1])

    def _process(self, videos: list[torch.Tensor], kwargs: dict[str, object]) -> dict[str, Any]:
        settings = self._processor.video_processor
        if kwargs.keys() <= _PLAIN_KEYWORDS and keeps_frames(self._processor):
            shapes = [frames.to("meta") for frames in videos]  # the ids and grids need no pixel
            output = dict(self._called(videos=shapes, do_rescale=False, do_normalize=False, **kwargs))
            return output | {"pixel_values_videos": [frames_of([frames], settings) for frames in videos]}
        output = dict(self._called(videos=videos, **kwargs))
        rows = kept_pixels(output["pixel_values_videos"], self._dtype)
        return output | {"pixel_values_videos": rows.split(output["video_grid_thw"].prod(1).tolist())}


class FramesProcessor(_FramesCall):
    """A processor that leaves videos as uint8 frames, and answers a repeat from memory. So does its video processor."""

    def __init__(self, processor: ProcessorMixin, dtype: torch.dtype) -> None:
        super().__init__(processor, processor, dtype)
        self.video_processor = _FramesCall(processor, processor.video_processor, dtype)

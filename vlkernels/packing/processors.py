"""Which processors' pixels can stay uint8, and a stand-in for one that a trainer calls itself."""

from threading import Lock
from typing import Any

import numpy as np
import torch

from vlkernels.ops.pack_frames import MERGE, PAIR, PATCH
from vlkernels.packing.frames import Frames

# With any other keyword, or unusual settings, the processor makes the patch rows itself.
_PLAIN_KEYWORDS = {"text", "return_tensors", "do_resize", "do_sample_frames", "video_metadata"}


def check_processor(processor: Any, kind: str = "video") -> None:
    videos = getattr(processor, "video_processor", None)
    is_qwen = any(base.__name__.startswith("Qwen3VL") for base in type(processor).__mro__)
    if not is_qwen or not type(videos).__name__.startswith("Qwen3VL"):
        raise TypeError(f"processor must be a Qwen3VLProcessor, got {type(processor).__name__}")
    settings = getattr(processor, f"{kind}_processor")
    published = {"patch_size": PATCH, "merge_size": MERGE, "temporal_patch_size": PAIR}
    for name, value in (published | {"do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}).items():
        if getattr(settings, name) != value:
            raise ValueError(
                f"uint8 pixels need the published {name} of {value}, but the {kind} processor has "
                f"{getattr(settings, name)}; call the processor itself"
            )


class FramesProcessor:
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
        if kwargs.keys() <= _PLAIN_KEYWORDS and keeps_frames(self._processor):
            shapes = [frames.to("meta") for frames in videos]  # the ids and grids need no pixel
            output = dict(self._processor(videos=shapes, do_rescale=False, do_normalize=False, **kwargs))
            mean, std = (np.broadcast_to(values, 3).tolist() for values in (settings.image_mean, settings.image_std))
            return output | {"pixel_values_videos": [Frames.of(frames, mean, std) for frames in videos]}
        output = dict(self._processor(videos=videos, **kwargs))
        rows = kept_pixels(output["pixel_values_videos"], self._dtype)
        return output | {"pixel_values_videos": rows.split(output["video_grid_thw"].prod(1).tolist())}


def keeps_frames(processor: Any, kind: str = "video") -> bool:
    """Tell whether this is Qwen3-VL's processor as published, whose videos or images can stay uint8."""
    try:
        check_processor(processor, kind)
    except (TypeError, ValueError):
        return False
    return True


def kept_pixels(pixels: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the dtype that the tower would cast them to, and fit for autograd: a trainer may encode in inference mode."""
    with torch.inference_mode(False):
        return pixels.to(dtype, copy=pixels.is_inference())

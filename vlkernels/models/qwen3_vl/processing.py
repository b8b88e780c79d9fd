"""The Qwen3-VL processor's ids, grids and sizes, without its fp32 pixels. Qwen3.5 has the same processor.

This module meets the `Processing` protocol of `vlkernels.models.processors`.
"""

from functools import partial

from transformers.video_processing_utils import BaseVideoProcessor

from vlkernels.models import patch_grids
from vlkernels.models.patch_grids import frame_size as frame_size
from vlkernels.models.patch_grids import media_prompt as media_prompt
from vlkernels.models.qwen3_vl.processing_difference import media_difference as media_difference
from vlkernels.ops.pack_frames import MERGE, PAIR, PATCH

TURN_MARK = "<|im_start|>"
TOKEN_SIDE = PATCH * MERGE
HAS_CLIP_BUDGET = HAS_TIMESTAMPS = True

frame_areas = partial(patch_grids.frame_areas, TOKEN_SIDE)


def check_processor(processor: object, kind: str = "video") -> None:
    """Raise unless this is Qwen3-VL's processor, with the published settings for a "video" or an "image"."""
    patch_grids.check_class(processor, "Qwen3VL", videos="Qwen3VL")
    patch_grids.check_settings(processor, kind, PATCH)


def set_defaults(
    videos: BaseVideoProcessor, frames: int | None, sample_fps: float | None, max_pixels: int | None
) -> None:
    """Make a video processor sample and size a file as `load_video` does with these options, as far as it can."""
    if frames is not None or sample_fps is not None:
        videos.fps, videos.num_frames, videos.min_frames = sample_fps, None, PAIR
        videos.max_frames = frames or videos.max_frames
    if max_pixels is not None:
        videos.size = type(videos.size)(**dict(videos.size) | {"longest_edge": max_pixels * videos.max_frames})
        if patch_grids.uncapped_frames(videos):  # this release can limit each frame, whatever their number
            videos.cap_pixels_per_frame, videos.max_video_tokens = True, max_pixels // TOKEN_SIDE**2


def position_difference() -> None:
    """Transformers and the engines number its tokens alike."""

"""The Qwen2.5-VL processor's ids, grids and sizes, without its fp32 pixels.

This module meets the `Processing` protocol of `vlkernels.models.processors`.
"""

from functools import partial

from transformers import ProcessorMixin
from transformers.video_processing_utils import BaseVideoProcessor

from vlkernels.layout.spans import Ints
from vlkernels.models import patch_grids
from vlkernels.models.differences import first_difference, run_lengths
from vlkernels.models.patch_grids import frame_size as frame_size
from vlkernels.models.patch_grids import media_prompt as media_prompt
from vlkernels.models.qwen2_5_vl.time_axis import StockTimeAxis
from vlkernels.ops.pack_frames import MERGE, PAIR

_PATCH = 14
_TOKENS_PER_SECOND = 2  # in the published configs
_EVERY_FRAME = 1e6  # frames a second, so that `max_frames` alone limits their number

TURN_MARK = "<|im_start|>"
TOKEN_SIDE = _PATCH * MERGE
HAS_CLIP_BUDGET = HAS_TIMESTAMPS = False

frame_areas = partial(patch_grids.frame_areas, TOKEN_SIDE)
position_difference = StockTimeAxis(_TOKENS_PER_SECOND).engine_difference


def check_processor(processor: object, kind: str = "video") -> None:
    """Raise unless this is Qwen2.5-VL's processor, with the published settings for a "video" or an "image"."""
    patch_grids.check_class(processor, "Qwen2_5_VL", videos="Qwen2VL")
    patch_grids.check_settings(processor, kind, _PATCH)


def set_defaults(
    videos: BaseVideoProcessor, frames: int | None, sample_fps: float | None, max_pixels: int | None
) -> None:
    """Make a video processor sample and size a file as `load_video` does with these options, as far as it can."""
    if frames is not None or sample_fps is not None:
        videos.do_sample_frames, videos.fps, videos.num_frames = True, sample_fps or _EVERY_FRAME, None
        videos.min_frames, videos.max_frames = PAIR, frames or videos.max_frames
    if max_pixels is not None:
        limits = {"shortest_edge": min(videos.size["shortest_edge"], max_pixels), "longest_edge": max_pixels}
        videos.size = type(videos.size)(**dict(videos.size) | limits)


def media_difference(trainer_ids: Ints, rollout_ids: Ints, processor: ProcessorMixin) -> str | None:
    """A video is one run of placeholders, so its frames and their size cannot be told apart."""
    try:
        patch_grids.check_class(processor, "Qwen2_5_VL", videos="Qwen2VL")
    except TypeError:
        return None
    for kind, token in (("video", processor.video_token_id), ("image", processor.image_token_id)):
        trainer, rollout = run_lengths(trainer_ids == token), run_lengths(rollout_ids == token)
        if len(trainer) != len(rollout):
            return f"the trainer's ids hold {len(trainer)} {kind}s and the rollout's {len(rollout)}; give both all"
        if trainer == rollout:
            continue
        ours, theirs = first_difference(trainer, rollout)
        small, big = sorted((ours, theirs))
        if small == 1:
            side = "trainer" if ours == small else "rollout"
            return f"the {side}'s placeholders were not expanded; pass the ids that the model ran, not the request's"
        if big == 2 * small - 1:
            side = "trainer" if ours == big else "rollout"
            return (
                f"the {side}'s ids were expanded twice; give it the prompt with one placeholder for each video or image"
            )
        return (
            f"the frame count or the frame size differs, with {ours} tokens for one {kind} in the trainer and {theirs} "
            "in the rollout; sample the frames once, and give both the same pixel budget"
        )
    return None

"""The Qwen3-VL processor's ids, grids and sizes, without its fp32 pixels. Qwen3.5 has the same processor.

This module meets the `Processing` protocol of `vlkernels.models.processors`.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import BaseImageProcessor, BatchFeature, ProcessorMixin, Qwen3VLVideoProcessor
from transformers.video_processing_utils import BaseVideoProcessor

from vlkernels.models.qwen3_vl.processing_difference import media_difference as media_difference
from vlkernels.ops.pack_frames import MERGE, PAIR, PATCH
from vlkernels.packing.frames import Frames

TURN_MARK = "<|im_start|>"
_PUBLISHED = {"patch_size": PATCH, "merge_size": MERGE, "temporal_patch_size": PAIR}
_PUBLISHED_SCALING = {"do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}
_NO_SCALING = {"do_rescale": False, "do_normalize": False}
_NO_BUDGET = {"shortest_edge": 1, "longest_edge": 2**62}
# The defaults of qwen-vl-utils, in pixels: the least and the most of a frame, and the most of a video's frame pairs.
_FRAME_AREAS = 128 * (PATCH * MERGE) ** 2, 768 * (PATCH * MERGE) ** 2
_VIDEO_AREA = 0.9 * 128_000 * (PATCH * MERGE) ** 2


def check_processor(processor: object, kind: str = "video") -> None:
    """Raise unless this is Qwen3-VL's processor, with the published settings for a "video" or an "image"."""
    is_qwen = any(base.__name__.startswith("Qwen3VL") for base in type(processor).__mro__)
    if not is_qwen or not type(getattr(processor, "video_processor", None)).__name__.startswith("Qwen3VL"):
        raise TypeError(f"processor must be a Qwen3VLProcessor, got {type(processor).__name__}")
    settings = getattr(processor, f"{kind}_processor")
    for name, value in (_PUBLISHED | _PUBLISHED_SCALING).items():
        if getattr(settings, name) != value:
            raise ValueError(
                f"uint8 pixels need the published {name} of {value}, but the {kind} processor has "
                f"{getattr(settings, name)}; call the processor itself"
            )


def uncapped_frames() -> dict[str, bool]:
    """Return the video processor's option that leaves a frame's size to the clip's budget, if this release has it."""
    known = Qwen3VLVideoProcessor.valid_kwargs.__annotations__
    return {"cap_pixels_per_frame": False} if "cap_pixels_per_frame" in known else {}


def frame_size(processor: ProcessorMixin, frames: int, size: tuple[int, int], keep_size: bool) -> tuple[int, int]:
    """Return the height and width that the processor gives to so many frames of this size."""
    options = {"size": dict(_NO_BUDGET), **uncapped_frames()} if keep_size else {}
    blank = torch.empty((max(frames, PAIR), 3, *size), dtype=torch.uint8, device="meta")
    output = processor.video_processor([blank], do_sample_frames=False, return_tensors="pt", **_NO_SCALING, **options)
    _, rows, columns = output["video_grid_thw"][0].tolist()
    return rows * PATCH, columns * PATCH


def frame_areas(frames: int, least: float | None, most: float, has_total: bool) -> tuple[float, float]:
    """Complete a part's limits on a frame's area with the defaults of qwen-vl-utils, whose keys they are.

    That library lets its default floor exceed a limit that was given. Here the limit holds.
    """
    floor = _FRAME_AREAS[0] if least is None else least
    ceiling = _FRAME_AREAS[1] if has_total else min(_FRAME_AREAS[1], _VIDEO_AREA / frames * PAIR)
    most = min(most, max(ceiling, int(1.05 * floor)))
    return floor if floor <= most else 0, most


def set_defaults(
    videos: BaseVideoProcessor, frames: int | None, sample_fps: float | None, max_pixels: int | None
) -> None:
    """Make a video processor sample and size a file as `load_video` does with these options, as far as it can."""
    if frames is not None or sample_fps is not None:
        videos.fps, videos.num_frames, videos.min_frames = sample_fps, None, PAIR
        videos.max_frames = frames or videos.max_frames
    if max_pixels is not None:
        videos.size = type(videos.size)(**dict(videos.size) | {"longest_edge": max_pixels * videos.max_frames})
        if uncapped_frames():  # this release can limit each frame, whatever their number
            videos.cap_pixels_per_frame, videos.max_video_tokens = True, max_pixels // (PATCH * MERGE) ** 2


def media_prompt(
    processor: ProcessorMixin,
    text: str,
    videos: Sequence[Tensor],
    metadata: Sequence[Mapping[str, Any]],
    images: Sequence[Tensor],
) -> BatchFeature:
    """Return the processor's output, with the pixels left as they are.

    Args:
        text: a templated chat, with one placeholder for each video and image.
        videos: uint8 [frames, 3, height, width] each, at their final sizes.
        metadata: each video's, with at least two `frames_indices`: the processor refuses a single frame.
        images: uint8 [1, 3, height, width] each, at their final sizes.
    """
    inputs: dict[str, object] = {"do_resize": False, **_NO_SCALING}
    if videos:  # on meta tensors the processor works out the grids and the timestamps, and touches no pixel
        inputs["videos"] = [video.to("meta").expand(max(len(video), PAIR), -1, -1, -1) for video in videos]
        inputs |= {"video_metadata": list(deepcopy(metadata)), "do_sample_frames": False, **uncapped_frames()}
    if images:  # not meta tensors, since an image processor may work through Pillow
        inputs["images"] = [image[0] for image in images]
    prompt = processor(text=[text], return_tensors="pt", **inputs)
    prompt.pop("video_metadata", None)
    if videos:
        prompt["pixel_values_videos"] = _frames(videos, processor.video_processor)
        prompt["pixel_values_videos"].metadata = tuple(metadata)
    if images:
        prompt["pixel_values"] = _frames(images, processor.image_processor)
    return prompt


def _frames(clips: Sequence[Tensor], settings: BaseImageProcessor) -> Frames:
    mean, std = (torch.tensor(values).expand(3).tolist() for values in (settings.image_mean, settings.image_std))
    return Frames.joined(clips, mean, std)

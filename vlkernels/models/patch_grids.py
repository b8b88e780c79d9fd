"""What the processors have in common that cut frames into a grid of patches: their output, without fp32 pixels."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import BaseImageProcessor, BatchFeature, ProcessorMixin
from transformers.video_processing_utils import BaseVideoProcessor

from vlkernels.ops.pack_frames import MERGE, PAIR
from vlkernels.packing.frames import Frames

_PUBLISHED = {"merge_size": MERGE, "temporal_patch_size": PAIR}
_PUBLISHED_SCALING = {"do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}
_NO_SCALING = {"do_rescale": False, "do_normalize": False}
_NO_BUDGET = {"shortest_edge": 1, "longest_edge": 2**62}
# The defaults of qwen-vl-utils, in tokens: the least and the most of a frame, and the most of a video's frame pairs.
_FRAME_TOKENS = 128, 768
_VIDEO_TOKENS = 0.9 * 128_000


def check_class(processor: object, name: str, videos: str) -> None:
    """Raise unless the class of the processor and that of its video processor have names that start so."""
    is_ours = any(base.__name__.startswith(name) for base in type(processor).__mro__)
    if not is_ours or not type(getattr(processor, "video_processor", None)).__name__.startswith(videos):
        raise TypeError(f"processor must be a {name}Processor, got {type(processor).__name__}")


def check_settings(processor: object, kind: str, patch: int) -> None:
    """Raise unless the processor has the published settings for a "video" or an "image"."""
    settings = getattr(processor, f"{kind}_processor")
    for name, value in ({"patch_size": patch} | _PUBLISHED | _PUBLISHED_SCALING).items():
        if getattr(settings, name) != value:
            raise ValueError(
                f"uint8 pixels need the published {name} of {value}, but the {kind} processor has "
                f"{getattr(settings, name)}; call the processor itself"
            )


def uncapped_frames(videos: BaseVideoProcessor | type[BaseVideoProcessor]) -> dict[str, bool]:
    """Return the video processor's option that leaves a frame's size to its `size` alone, if this release has it."""
    return {"cap_pixels_per_frame": False} if "cap_pixels_per_frame" in videos.valid_kwargs.__annotations__ else {}


def frame_size(processor: ProcessorMixin, frames: int, size: tuple[int, int], keep_size: bool) -> tuple[int, int]:
    """Return the height and width that the processor gives to so many frames of this size."""
    videos = processor.video_processor
    options = {"size": dict(_NO_BUDGET), **uncapped_frames(videos)} if keep_size else {}
    blank = torch.empty((max(frames, PAIR), 3, *size), dtype=torch.uint8, device="meta")
    output = videos([blank], do_sample_frames=False, return_tensors="pt", **_NO_SCALING, **options)
    _, rows, columns = output["video_grid_thw"][0].tolist()
    return rows * videos.patch_size, columns * videos.patch_size


def frame_areas(side: int, frames: int, least: float | None, most: float, has_total: bool) -> tuple[float, float]:
    """Complete a part's limits on a frame's area with the defaults of qwen-vl-utils, whose keys they are.

    That library lets its default floor exceed a limit that was given. Here the limit holds. A token is `side` wide.
    """
    floor = _FRAME_TOKENS[0] * side**2 if least is None else least
    ceiling = _FRAME_TOKENS[1] * side**2
    share = ceiling if has_total else _VIDEO_TOKENS * side**2 / frames * PAIR
    most = min(most, max(min(ceiling, share), int(1.05 * floor)))
    return floor if floor <= most else 0, most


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
    if videos:  # on meta tensors the processor works out the grids and the times, and touches no pixel
        inputs["videos"] = [video.to("meta").expand(max(len(video), PAIR), -1, -1, -1) for video in videos]
        inputs |= {"video_metadata": list(deepcopy(metadata)), "do_sample_frames": False}
        inputs |= uncapped_frames(processor.video_processor)
    if images:  # not meta tensors, since an image processor may work through Pillow
        inputs["images"] = [image[0] for image in images]
    if (bos := processor.tokenizer.bos_token) and text.startswith(bos):  # as `apply_chat_template` does
        inputs["add_special_tokens"] = False
    prompt = processor(text=[text], return_tensors="pt", **inputs)
    prompt.pop("video_metadata", None)
    if videos:
        prompt["pixel_values_videos"] = frames_of(videos, processor.video_processor)
        prompt["pixel_values_videos"].metadata = tuple(metadata)
    if images:
        prompt["pixel_values"] = frames_of(images, processor.image_processor)
    return prompt


def frames_of(clips: Sequence[Tensor], settings: BaseImageProcessor) -> Frames:
    """Hold uint8 clips as the `Frames` that expand to what this image or video processor makes of them."""
    mean, std = (torch.tensor(values).expand(3).tolist() for values in (settings.image_mean, settings.image_std))
    return Frames.joined(clips, mean, std, settings.patch_size)

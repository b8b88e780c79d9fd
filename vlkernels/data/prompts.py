"""The Qwen3-VL processor's ids and grids, without its fp32 pixels."""

import re
import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.image_utils import SizeDict
from transformers.video_processing_utils import BaseVideoProcessor

from vlkernels.data.video.video import Video
from vlkernels.frameworks.transformers_releases import uncapped_frames
from vlkernels.ops.pack_frames import MERGE, PAIR, PATCH
from vlkernels.packing.frames import Frames

_RESIZE_FRAMES = 8  # at a time


def media_prompt(processor: Any, text: str, videos: Sequence[Video], images: Sequence[Tensor]) -> Any:
    """The processor's output for videos and [1, 3, height, width] images that already have their final sizes."""
    # On meta tensors the processor works out the grids and the timestamps, and touches no pixel.
    inputs: dict[str, Any] = {"do_resize": False, "do_rescale": False, "do_normalize": False}
    if videos:
        each = [video.processor_inputs() for video in videos]
        metadata = tuple(one["video_metadata"][0] for one in each)
        inputs |= {"videos": [one["videos"][0].to("meta") for one in each], "video_metadata": list(deepcopy(metadata))}
        inputs |= {"do_sample_frames": False, **uncapped_frames()}
    if images:  # which a processor that works through Pillow must be able to read
        inputs["images"] = [image[0] for image in images]
    prompt = processor(text=[text], return_tensors="pt", **inputs)
    prompt.pop("video_metadata", None)
    if videos:
        prompt["pixel_values_videos"] = _frames([video.frames for video in videos], processor.video_processor)
        prompt["pixel_values_videos"].metadata = metadata
    if images:
        prompt["pixel_values"] = _frames(images, processor.image_processor)
    return prompt


def _frames(clips: Sequence[Tensor], settings: Any) -> Frames:
    mean, std = (torch.tensor(values).expand(3).tolist() for values in (settings.image_mean, settings.image_std))
    return Frames.joined(clips, mean, std)


def video_size(processor: Any, frames: int, size: tuple[int, int], keep_size: bool) -> tuple[int, int]:
    """The height and width that the processor gives to so many frames of this size."""
    options = {"size": {"shortest_edge": 1, "longest_edge": 2**62}, **uncapped_frames()} if keep_size else {}
    blank = torch.empty((max(frames, PAIR), 3, *size), dtype=torch.uint8, device="meta")
    grid = processor.video_processor(
        videos=[blank], do_sample_frames=False, do_rescale=False, do_normalize=False, return_tensors="pt", **options
    )["video_grid_thw"]
    return int(grid[0, 1]) * PATCH, int(grid[0, 2]) * PATCH


def sized_video(processor: Any, video: Video, keep_size: bool) -> Video:
    count, _, was_high, was_wide = video.frames.shape
    height, width = video_size(processor, count, (was_high, was_wide), keep_size)
    if video.max_pixels is not None and min(was_high - height, was_wide - width) >= PATCH * MERGE:
        warnings.warn(
            f"vlkernels: the processor's budget for a whole clip shrinks these frames from {was_wide}x{was_high} "
            f"to {width}x{height}; pass keep_size=True to keep them as they were loaded",
            stacklevel=4,
        )
    return replace(video, frames=resized(video.frames, (height, width), processor.video_processor))


def check_text(text: str, processor: Any) -> None:
    """Datasets for other trainers mark a medium's place with a tag, which this processor takes as plain words."""
    placeholders = [getattr(processor, name, None) for name in ("video_token", "image_token")]
    if (tag := re.search("<(video|image)>", text)) and tag[0] not in placeholders:
        warnings.warn(
            f"vlkernels: the text holds a literal {tag[0]}, which the model reads as words and not as the {tag[1]}; "
            f"remove it, and to place a {tag[1]} inside the text, give chat_prompt a part of its own for each",
            stacklevel=4,
        )


def video_chat(processor: Any, text: str) -> str:
    """A chat with one video placeholder, from such a chat or from a bare question."""
    check_text(text, processor)
    if processor.video_token not in text and "<|im_start|>" not in text:
        text = chat_text(processor, text)
    if (count := text.count(processor.video_token)) != 1 or processor.image_token in text:
        raise ValueError(
            f"text holds {count} {processor.video_token} and {text.count(processor.image_token)} "
            f"{processor.image_token}, but must hold one video and no image; use chat_prompt for more"
        )
    return text


def chat_text(processor: Any, question: str) -> str:
    content = [{"type": "video"}, {"type": "text", "text": question}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def resized(frames: Tensor, size: tuple[int, int], videos: Any) -> Tensor:
    """As the video or image processor `videos` scales them, but a few at a time."""
    if frames.shape[2:] == size:
        return frames
    scaled = frames.new_empty((len(frames), 3, *size))
    for part, place in zip(frames.split(_RESIZE_FRAMES), scaled.split(_RESIZE_FRAMES), strict=True):
        place.copy_(BaseVideoProcessor.resize(videos, part, SizeDict(height=size[0], width=size[1]), videos.resample))
    return scaled

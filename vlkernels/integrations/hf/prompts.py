"""`video_prompt`: the stock processor's ids and grid, without its fp32 pixels."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.image_utils import SizeDict
from transformers.video_processing_utils import BaseVideoProcessor

from vlkernels.ops.pack_frames import MERGE, PAIR, PATCH
from vlkernels.qwen3_vl.frames import Frames
from vlkernels.video.video import Video

_RESIZE_FRAMES = 8  # at a time


def video_prompt(processor: Any, text: str, video: Video, keep_size: bool) -> Any:
    videos = _checked_video_processor(processor)
    if not isinstance(video, Video):
        raise TypeError(f"video must be the result of vlkernels.load_video, got {type(video).__name__}")
    text = video_chat(processor, text)

    # On meta tensors the processor works out the size, the grid and the timestamps, and touches no pixel.
    inputs = video.processor_inputs()
    inputs.update(do_rescale=False, do_normalize=False)
    inputs["videos"] = [inputs["videos"][0].to("meta")]
    inputs.pop("size", None)
    if keep_size:
        inputs |= {"size": {"shortest_edge": 1, "longest_edge": 2**62}, "cap_pixels_per_frame": False}
    prompt = processor(text=[text], return_tensors="pt", **inputs)
    prompt.pop("video_metadata", None)
    height, width = (side * PATCH for side in prompt["video_grid_thw"][0, 1:].tolist())
    if (
        video.max_pixels is not None
        and min(video.frames.shape[2] - height, video.frames.shape[3] - width) >= PATCH * MERGE
    ):
        warnings.warn(
            f"vlkernels: the processor's budget for a whole clip shrinks these frames from {video.frames.shape[3]}x"
            f"{video.frames.shape[2]} to {width}x{height}; pass keep_size=True to keep them as they were loaded",
            stacklevel=3,
        )
    mean, std = (torch.tensor(values).expand(3).tolist() for values in (videos.image_mean, videos.image_std))
    prompt["pixel_values_videos"] = Frames.of(_resized(video.frames, height, width, videos), mean, std)
    return prompt


def video_chat(processor: Any, text: str) -> str:
    """A chat with one video placeholder, from such a chat or from a bare question."""
    if not isinstance(text, str):
        raise TypeError(f"text must be one string, got {type(text).__name__}; call video_prompt once for each prompt")
    if processor.video_token not in text and "<|im_start|>" not in text:
        text = chat_text(processor, text)
    if (count := text.count(processor.video_token)) != 1 or processor.image_token in text:
        raise ValueError(
            f"text holds {count} {processor.video_token} and {text.count(processor.image_token)} "
            f"{processor.image_token}, but must hold one video and no image; use the processor itself for more"
        )
    return text


def chat_text(processor: Any, question: str) -> str:
    content = [{"type": "video"}, {"type": "text", "text": question}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def _checked_video_processor(processor: Any) -> Any:
    videos = getattr(processor, "video_processor", None)
    if not hasattr(processor, "video_token") or not type(videos).__name__.startswith("Qwen3VL"):
        raise TypeError(f"processor must be a Qwen3VLProcessor, got {type(processor).__name__}")
    published = {"patch_size": PATCH, "merge_size": MERGE, "temporal_patch_size": PAIR}
    for name, value in (published | {"do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}).items():
        if getattr(videos, name) != value:
            raise ValueError(
                f"video_prompt needs the published {name} of {value}, but the processor has {getattr(videos, name)}; "
                "call the processor itself"
            )
    return videos


def _resized(frames: Tensor, height: int, width: int, videos: Any) -> Tensor:
    if frames.shape[2:] == (height, width):
        return frames
    resized = frames.new_empty((len(frames), 3, height, width))
    for part, place in zip(frames.split(_RESIZE_FRAMES), resized.split(_RESIZE_FRAMES), strict=True):
        place.copy_(BaseVideoProcessor.resize(videos, part, SizeDict(height=height, width=width), videos.resample))
    return resized

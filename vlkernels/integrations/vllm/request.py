"""A request that leaves vLLM nothing to decide: no frames to sample, no size to pick, one placeholder for each clip."""

import re
from collections.abc import Mapping
from copy import deepcopy
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from vlkernels.data.chats import request_prompt
from vlkernels.data.video.video import Video
from vlkernels.models.processors import processing_of

if TYPE_CHECKING:
    from transformers import ProcessorMixin


def video_request(processor: "ProcessorMixin", text: object, video: Video | None, keep_size: bool) -> dict[str, Any]:
    prompt = request_prompt(processor, text, video, keep_size)
    media: dict[str, object] = {}
    if "pixel_values" in prompt:
        media["image"] = [image[0].permute(1, 2, 0).cpu().numpy() for image in prompt["pixel_values"].clips()]
    if (frames := prompt.get("pixel_values_videos")) is not None:
        videos = [_video(clip, metadata) for clip, metadata in zip(frames.clips(), frames.metadata, strict=True)]
        media["video"] = videos if len(videos) > 1 else videos[0]
    unexpanded = _without_timestamps if processing_of(processor).HAS_TIMESTAMPS else _without_repeats
    request = {"prompt_token_ids": unexpanded(processor, prompt)}
    return request | ({"multi_modal_data": media, "mm_processor_kwargs": {"do_resize": False}} if media else {})


def _video(frames: Tensor, metadata: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
    frames = frames.expand(len(metadata["frames_indices"]), -1, -1, -1)  # a single frame is listed twice
    return frames.permute(0, 2, 3, 1).cpu().numpy(), deepcopy(metadata) | {"do_sample_frames": False}


def _without_repeats(processor: "ProcessorMixin", prompt: Mapping[str, Any]) -> list[int]:
    """Return the ids with one placeholder for each clip, where a clip is one run of them."""
    ids, placeholders = prompt["input_ids"][0].tolist(), (processor.image_token_id, processor.video_token_id)
    return [token for before, token in pairwise([-1, *ids]) if token != before or token not in placeholders]


def _without_timestamps(processor: "ProcessorMixin", prompt: Mapping[str, Any]) -> list[int]:
    """Return the ids with one bare placeholder for each clip, where each frame pair has a timestamp and marks."""
    tokenizer, ids = processor.tokenizer, prompt["input_ids"][0].tolist()
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    start, video, image, end = (
        re.escape(getattr(processor, f"{name}_token")) for name in ("vision_start", "video", "image", "vision_end")
    )
    pieces = []  # the text before each video, the video, and at last the rest
    for pairs in prompt["video_grid_thw"][:, 0].tolist() if "video_grid_thw" in prompt else ():
        *both, text = re.split(rf"((?:<[\d.]+ seconds>{start}(?:{video})+{end}){{{pairs}}})", text, maxsplit=1)
        pieces += both
    tokens = tokenizer([*pieces, text], add_special_tokens=False)["input_ids"]
    if sum(map(len, tokens)) != len(ids) or [token for piece in tokens for token in piece] != ids:
        raise ValueError(
            "the text before a video shares a token with its first timestamp, which vLLM tokenises apart, so the "
            "engine's ids would differ from the trainer's there; end that text with a newline"
        )
    around = [re.sub(f"(?:{image})+", processor.image_token, piece) for piece in [*pieces[::2], text]]
    return tokenizer(processor.video_token.join(around), add_special_tokens=False)["input_ids"]

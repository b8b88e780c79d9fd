"""Our videos in ms-swift's Qwen templates, for the trainer, a colocated engine and `swift rollout` alike.

This replaces two methods. The engine has no hook. A template of our own (`register_template`) would have to be chosen
before the plugin knows whether it supports the run, or else by a second switch, `--template`.
"""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from qwen_vl_utils import vision_process
from swift.infer_engine.infer_engine import InferEngine
from swift.template import Template
from swift.template.template_inputs import StdTemplateInputs
from swift.template.templates.qwen import Qwen2_5VLTemplate, Qwen2VLTemplate, Qwen3VLTemplate

from vlkernels.integrations.swift.videos import DecodedVideo, keeping_videos

_DECODERS = min(8, len(os.sched_getaffinity(0)))  # videos at a time; more than the cores would only take memory
_stock_replace_tag, _stock_batch_encode = Qwen2VLTemplate.replace_tag, InferEngine._batch_encode
_TEMPLATES = (Qwen2_5VLTemplate, Qwen3VLTemplate)  # Qwen3.5's extends the second


class _Installed:
    """Making one installs the videos. So does unpickling one, as a spawned loader worker does with its template."""

    def __init__(self) -> None:
        InferEngine._batch_encode = _batch_encode
        for template in _TEMPLATES:
            template.replace_tag = _replace_tag

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Installed, ()


def install_videos(template: Template) -> None:
    """Decode videos with our loader, in this process and in any that is sent `template`."""
    template.vlk_installed = _Installed()


def decode_side_by_side(template: Template, rows: Iterable[object]) -> None:
    """Decode the rows' videos, inside `keeping_videos`. An error waits for its row, where ms-swift may resample."""
    if not isinstance(template, _TEMPLATES):  # any other keeps nothing that it decodes
        return
    distinct = {}
    for row in rows:
        fields = row if isinstance(row, dict) else vars(row)
        if fields.get("videos"):
            distinct[repr((fields["videos"], fields.get("chat_template_kwargs")))] = row
    with ThreadPoolExecutor(_DECODERS) as pool:
        for row in distinct.values():
            pool.submit(template.encode, row)


def _batch_encode(engine: InferEngine, requests: list[object], *args: object, **kwargs: object) -> Any:
    """Decode first: the stock threads take requests in order, and would all wait for the first group's video."""
    with keeping_videos():
        if engine.template.mode == "vllm":
            decode_side_by_side(engine.template, requests)
        return _stock_batch_encode(engine, requests, *args, **kwargs)


def _replace_tag(template: Template, media_type: str, index: int, inputs: StdTemplateInputs) -> list[str]:
    if media_type != "video":
        return _stock_replace_tag(template, media_type, index, inputs)

    request = {"video": inputs.videos[index], **inputs.chat_template_kwargs}
    if isinstance(request["video"], list):
        request["sample_fps"] = vision_process.FPS
    video = DecodedVideo.of(request, template.processor.image_processor.patch_size)
    vars(inputs).setdefault("vlk_videos", []).append(video)  # an asynchronous engine holds `inputs` while it runs
    return (_with_times if template.version == "v3" else _with_rate)(template, video, index, inputs)


def _with_rate(template: Template, video: DecodedVideo, index: int, inputs: StdTemplateInputs) -> list[str]:
    """Hand over a video as Qwen2.5-VL takes it, with one rate for all its frames."""
    inputs.videos[index] = video.frames
    inputs.mm_processor_kwargs.setdefault("fps", []).append(video.sample_fps)
    if template.mode == "vllm":
        inputs.mm_processor_kwargs["do_resize"] = False
    return ["<|vision_start|><|video_pad|><|vision_end|>"]


def _with_times(template: Template, video: DecodedVideo, index: int, inputs: StdTemplateInputs) -> list[str]:
    """Hand over a video as Qwen3-VL takes it, with the time of each frame."""
    # ms-swift's engine counts time from `video_start`. The GRPO trainer has to score the prompt that was sampled.
    for_engine, numbers = template.mode == "vllm", video.metadata["frames_indices"]
    origin = numbers[0] if for_engine or getattr(template, "vlk_window_times", False) else 0
    metadata = video.metadata | {"frames_indices": [number - origin for number in numbers]}

    options = inputs.mm_processor_kwargs
    options["do_sample_frames"] = False
    if for_engine:
        from vllm.multimodal.media import MediaWithBytes

        # vLLM hashes these bytes for its caches, in place of all the frames of every request.
        inputs.videos[index], options["do_resize"] = (MediaWithBytes(video.frames, video.digest), metadata), False
        return ["<|vision_start|><|video_pad|><|vision_end|>"]
    inputs.videos[index] = video.frames
    options.setdefault("video_metadata", []).append(metadata)
    return ["<|video_pad|>"]

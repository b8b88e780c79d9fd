"""Videos as qwen-vl-utils samples and sizes them, through our loader, and decoded once while anything uses them."""

import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

import qwen_vl_utils
import torch
import xxhash
from qwen_vl_utils import vision_process
from swift.template import load_file
from torch import Tensor
from torchvision.transforms.functional import InterpolationMode, resize

from vlkernels.data.video.loading import read_clip
from vlkernels.data.video.video import Outline

_LONGEST_NAME = 255  # a longer string without a dot is base64

_in_use: "WeakValueDictionary[bytes, DecodedVideo]" = WeakValueDictionary()
_kept: list[set["DecodedVideo"]] = []  # one set for each open `keeping_videos`
_tables, _float_frames = Lock(), Lock()


class DecodedVideo:
    frames: Tensor  # contiguous uint8 [frames, 3, height, width]
    metadata: dict[str, Any]
    sample_fps: float  # the rate of `frames`

    def __init__(self) -> None:
        self._lock = Lock()

    @classmethod
    def of(cls, request: dict[str, Any], patch: int) -> "DecodedVideo":
        """Decode a request of `fetch_video`'s form. Threads that ask for one video share it, and others run at once."""
        key = xxhash.xxh3_128_digest(pickle.dumps((sorted(_pickled(request)), patch)))
        with _tables:
            video = _in_use.setdefault(key, cls())
            for kept in _kept:
                kept.add(video)
        with video._lock, torch.inference_mode(False):  # ms-swift encodes in inference mode
            if "frames" not in vars(video):
                read = _read_file if isinstance(request["video"], str) else _read_images
                video.frames, video.metadata, video.sample_fps = read(request, patch)
        return video

    @cached_property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.frames.numpy().data) + repr(self.frames.shape).encode()


@contextmanager
def keeping_videos() -> Iterator[None]:
    """Inside, a decoded video stays even while no request holds it."""
    _kept.append(set())
    try:
        yield
    finally:
        _kept.pop()


def _pickled(request: Mapping[str, Any]) -> Iterator[tuple[str, list[bytes]]]:
    """Pickle item by item, since the pickle of a whole also says which of its equal strings are one object."""
    for name, value in request.items():
        yield name, [pickle.dumps(item) for item in (value if isinstance(value, list) else [value])]


def _read_images(request: dict[str, Any], patch: int) -> tuple[Tensor, dict[str, Any], float]:
    with _float_frames:  # one at a time: it holds the clip in fp32, and has threads of its own
        frames, metadata = qwen_vl_utils.fetch_video(request, patch, return_video_metadata=True)
        return frames.to(torch.uint8, memory_format=torch.contiguous_format), metadata, request["sample_fps"]


def _read_file(request: dict[str, Any], patch: int) -> tuple[Tensor, dict[str, Any], float]:
    metadata: dict[str, Any] = {}

    def choose(clip: Outline) -> tuple[list[int], tuple[int, int]]:
        first, last, total = vision_process.calculate_video_frame_range(request, clip.frames, clip.fps)
        count = vision_process.smart_nframes(request, total, clip.fps)
        numbers = torch.linspace(first, last, count, device="cpu").round().long().tolist()
        metadata.update(fps=clip.fps, frames_indices=numbers, total_num_frames=total)
        return numbers, _frame_size(request, clip.size, count, patch * vision_process.SPATIAL_MERGE_SIZE)

    video = read_clip(_source(request["video"]), choose, fps=vision_process.FPS, resize=_resized)
    return video.frames, metadata, len(video.frames) / metadata["total_num_frames"] * metadata["fps"]


def _source(video: str) -> Any:
    """Return a path, or else the bytes that ms-swift fetches from a URL or decodes from base64."""
    video = video.strip()
    encoded = len(video) > _LONGEST_NAME and "." not in video and not os.path.exists(video)
    return load_file(video) if encoded or video.startswith(("http://", "https://", "data:")) else video


def _frame_size(request: Mapping[str, Any], size: tuple[int, int], frames: int, side: int) -> tuple[int, int]:
    """Size frames as `fetch_video` does, which cannot be asked without decoding. `side` is a token's, in pixels."""
    if {"resized_height", "resized_width"} <= request.keys():
        return vision_process.smart_resize(request["resized_height"], request["resized_width"], side)
    least = request.get("min_pixels", vision_process.VIDEO_MIN_TOKEN_NUM * side**2)
    clip_budget = request.get("total_pixels", vision_process.MODEL_SEQ_LEN * side**2 * 0.9)
    share = clip_budget / frames * vision_process.FRAME_FACTOR
    limit = max(min(share, vision_process.VIDEO_MAX_TOKEN_NUM * side**2), int(1.05 * least))
    return vision_process.smart_resize(*size, side, least, min(limit, request.get("max_pixels", limit)))


def _resized(frame: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize with `fetch_video`'s filter, so that no pixel changes. It works in fp32, so one channel at a time."""
    planes = [resize(plane, list(size), InterpolationMode.BICUBIC, antialias=True) for plane in frame.split(1, dim=1)]
    return torch.cat(planes, dim=1)

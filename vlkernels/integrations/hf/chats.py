"""`chat_prompt`: Qwen-style messages, with their videos and images read and sized."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from vlkernels.integrations.hf import prompts
from vlkernels.limits import MAX_FRAMES, whole_number
from vlkernels.packing.frames import Frames
from vlkernels.packing.processors import check_processor
from vlkernels.video.images import channels_first, read_image
from vlkernels.video.loading import IMAGES_FPS, find_clip, read_clip
from vlkernels.video.sampling import Sampling, fitted_size, positive, seconds
from vlkernels.video.sources import File
from vlkernels.video.video import TOKEN_SIDE, Outline, Video

Part = dict[str, Any]
Videos = dict[Any, Video]  # those that have been read, for prompts that ask several things about one

_SIZE_KEYS = ("max_pixels", "min_pixels", "resized_height", "resized_width")
_FRAME_KEYS = ("fps", "nframes", "min_frames", "max_frames", "video_start", "video_end", "sample_fps", "raw_fps")
_KEYS = {"image": _SIZE_KEYS, "video": (*_FRAME_KEYS, *_SIZE_KEYS, "total_pixels")}
_ANY_AREA = 2**62


def chat_prompt(
    processor: Any,
    messages: Any,
    add_generation_prompt: bool,
    keep_size: bool,
    template_options: Mapping[str, Any] | None = None,
    known: Videos | None = None,
) -> Any:
    check_processor(processor)
    if isinstance(messages, str | Mapping) or not len(messages) or not all(map(_is_message, messages)):
        raise TypeError(
            'messages must be one conversation, such as [{"role": "user", "content": ...}]; '
            "call chat_prompt once for each"
        )
    media: dict[str, list[Part]] = {"image": [], "video": []}
    chat = [_without_none(message) | {"content": _content(message.get("content"), media)} for message in messages]
    text = processor.apply_chat_template(
        chat, add_generation_prompt=add_generation_prompt, tokenize=False, **(template_options or {})
    )
    prompts.check_text(text)
    for kind, parts in media.items():
        if (count := text.count(token := getattr(processor, f"{kind}_token"))) != len(parts):
            raise ValueError(
                f"the messages hold {len(parts)} {kind} parts, but the templated chat has {count} {token}; "
                "remove that token from the text, and keep media out of roles whose template drops them, such as system"
            )
    if media["image"]:
        check_processor(processor, "image")
    known, videos = {} if known is None else known, []
    for part in media["video"]:
        key = _file_key(part) or object()
        if key not in known:
            known[key] = _video(processor, part, keep_size)
        videos.append(known[key])
    return prompts.media_prompt(
        processor, text, videos, [_image(processor, part, keep_size) for part in media["image"]]
    )


def request_prompt(processor: Any, text: Any, video: Video | None, keep_size: bool) -> Any:
    """The trainer's prompt for any arguments of an engine's `video_request`."""
    if video is not None or isinstance(text, str):
        return prompts.video_prompt(processor, text, video, keep_size)  # type: ignore[arg-type]
    if not isinstance(text, Mapping):
        return chat_prompt(processor, text, True, keep_size)
    pixels = [text[name] for name in ("pixel_values", "pixel_values_videos") if name in text]
    if "input_ids" not in text or not all(isinstance(one, Frames) for one in pixels):
        raise TypeError("the prompt must be the result of chat_prompt or video_prompt, with its pixels still uint8")
    return text


def _file_key(part: Part) -> tuple[Any, str] | None:
    """Equal for parts that ask for the same frames of a path, or of a file's bytes."""
    options = sorted((key, value) for key, value in part.items() if key != "source")
    return (part["source"], repr(options)) if isinstance(part["source"], str | bytes | PathLike) else None


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and "role" in message


def _without_none(fields: Mapping[str, Any]) -> Part:
    """A dataset's rows hold every key of their column, with None where it is unused."""
    return {key: value for key, value in fields.items() if value is not None}


def _content(content: Any, media: dict[str, list[Part]]) -> Any:
    """For the template. Each video and image is added to `media`, with its data under "source"."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = []
    for given in [content] if isinstance(content, Mapping) else content:
        part = _without_none(given) if isinstance(given, Mapping) else {"text": given}
        named = (key for key in ("video", "video_url", "image", "image_url", "text") if key in part)
        kind = str(part.pop("type", None) or next(named, None)).removesuffix("_url")
        if kind == "text" and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
            continue
        sources = [part.pop(key) for key in (kind, f"{kind}_url", "url", "path") if key in part]
        if kind not in media or len(sources) != 1:
            raise ValueError(
                'a part must hold one text, image or video, as in {"type": "video", "video": "clip.mp4"}; '
                f"got one of type {kind} with the keys {list(given) if isinstance(given, Mapping) else []}"
            )
        if unknown := sorted(key for key in part.keys() - _KEYS[kind] if key not in ("detail", "text")):
            warnings.warn(
                f"vlkernels: {', '.join(unknown)} does nothing in a {kind} part, which takes {', '.join(_KEYS[kind])}",
                stacklevel=5,
            )
        (source,) = sources
        if isinstance(source, Mapping):  # OpenAI's {"url": ...}, or a dataset's {"bytes": ..., "path": ...}
            source = source.get("url") or source.get("bytes") or source.get("path")
        media[kind].append(part | {"source": source})
        parts.append({"type": kind})
    return parts


def _count(part: Part, key: str, default: int, least: int = 1, most: int | None = None) -> int:
    value = part.get(key, default)  # a table's column of integers turns to floats once a row lacks one
    return whole_number(int(value) if isinstance(value, float) and value.is_integer() else value, key, least, most)


def _asked_size(part: Part, size: tuple[int, int], least: int, most: int) -> tuple[int, int]:
    """Whole tokens, with an area between the part's limits, or else these."""
    if ("resized_height" in part) != ("resized_width" in part):
        raise ValueError("resized_height and resized_width go together; give both or neither")
    if "resized_height" in part:
        size, least, most = (_count(part, "resized_height", 0), _count(part, "resized_width", 0)), 1, _ANY_AREA
    most = _count(part, "max_pixels", most, least=TOKEN_SIDE**2)
    least = max(TOKEN_SIDE**2, _count(part, "min_pixels", min(least, most), least=0, most=most))
    return smart_resize(*size, factor=TOKEN_SIDE, min_pixels=least, max_pixels=most)


def _image(processor: Any, part: Part, keep_size: bool) -> Tensor:
    pixels, limits = channels_first(read_image(part["source"], "an image"))[None], processor.image_processor.size
    least, most = (1, _ANY_AREA) if keep_size else (limits["shortest_edge"], limits["longest_edge"])
    size = _asked_size(part, pixels.shape[2:], least, most)
    return prompts.resized(pixels.contiguous(), size, processor.video_processor)


def _sampling(part: Part, settings: Any, rate: float | None) -> Sampling:
    """`rate` applies unless the part has `nframes`. With neither, every frame is taken."""
    start, end = (seconds(part.get(key), key) for key in ("video_start", "video_end"))
    if "nframes" in part:
        return Sampling(_count(part, "nframes", 0, most=MAX_FRAMES), None, start, end)
    most = _count(part, "max_frames", MAX_FRAMES if rate is None else settings.max_frames, most=MAX_FRAMES)
    return Sampling(most, rate, start, end, _count(part, "min_frames", settings.min_frames))


def _video(processor: Any, part: Part, keep_size: bool) -> Video:
    settings, source = processor.video_processor, part["source"]
    source = source if isinstance(source, Video) else find_clip(source)
    rate, images_fps = positive(part["fps"], "fps") if "fps" in part else None, IMAGES_FPS
    if isinstance(source, File | Video):
        if rate is not None and "nframes" in part:
            raise ValueError("a video has both fps and nframes; keep one, and use max_frames to limit a rate")
        rate = rate or (positive(part["sample_fps"], "sample_fps") if "sample_fps" in part else None)
        rate = (rate or settings.fps) if isinstance(source, File) else rate
    else:  # frames that were sampled before: the keys give their rate
        key = next((key for key in ("raw_fps", "sample_fps", "fps") if key in part), None)
        rate, images_fps = None, positive(part[key], key) if key else IMAGES_FPS
    sampling = _sampling(part, settings, rate)
    exact, limited = "resized_height" in part or "resized_width" in part, part.keys() & {*_SIZE_KEYS, "total_pixels"}

    def choose(clip: Outline) -> tuple[Sequence[int], tuple[int, int]]:
        numbers = sampling.numbers(clip)
        if not limited:
            return numbers, prompts.video_size(processor, len(numbers), clip.size, keep_size)
        shared = 2 * _count(part, "total_pixels", _ANY_AREA) // len(numbers)  # the two frames of a pair count once
        most = min(_count(part, "max_pixels", _ANY_AREA, least=TOKEN_SIDE**2), max(shared, TOKEN_SIDE**2))
        if exact or "min_pixels" in part:
            return numbers, _asked_size(part | {"max_pixels": most}, clip.size, 1, most)
        return numbers, fitted_size(*clip.size, most)

    scale = partial(prompts.resized, videos=settings)
    if isinstance(source, Video):
        video = _resampled(source, sampling, choose if limited else None, scale)
    else:  # the decoder scales to a limit, as in load_video; the processor's own sizes get its own pixels
        video = read_clip(source, choose, fps=images_fps, resize=None if limited else scale)
        if not limited:
            return video
    if limited:
        video = replace(video, max_pixels=video.frames.shape[2:].numel())
    return prompts.sized_video(processor, video, keep_size or exact)


def _resampled(video: Video, sampling: Sampling, choose: Any, scale: Any) -> Video:
    metadata, (count, _, height, width) = video.metadata, video.frames.shape
    step = (video.timestamps[-1] - video.timestamps[0]) / max(count - 1, 1)
    end = min(video.timestamps[-1] + step, metadata.get("duration") or float("inf"))
    clip = Outline((height, width), video.timestamps, metadata["fps"], max(end, video.timestamps[-1]))
    numbers, size = choose(clip) if choose else (sampling.numbers(clip), clip.size)
    frames = scale(video.frames if len(numbers) == count else video.frames[numbers], size)
    indices = [metadata["frames_indices"][number] for number in numbers]
    metadata = metadata | {"frames_indices": indices, "height": size[0], "width": size[1]}
    return Video(frames, [video.timestamps[number] for number in numbers], metadata, video.max_pixels)

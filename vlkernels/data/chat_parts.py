"""The parts of a conversation, and what their keys ask of a video or an image."""

import math
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Protocol, TypeAlias

from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.image_utils import SizeDict
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from vlkernels.data.video.frame_choice import Sampling, positive, seconds
from vlkernels.data.video.loading import IMAGES_FPS, find_clip
from vlkernels.data.video.sources import File
from vlkernels.data.video.video import Choose, Outline, Resize, Video
from vlkernels.layout.limits import MAX_FRAMES, whole_number
from vlkernels.models.sizes import rounded_size

Processor: TypeAlias = ProcessorMixin | PreTrainedTokenizerBase
Message = dict[str, Any]  # a role and its content
Part = dict[str, Any]  # one text, image or video of a content, with its keys
Size = tuple[int, int]  # height and width
PickFrames = Callable[..., Sequence[int]]  # a processor's `sample_frames`, with its options bound

SIZE_KEYS = ("max_pixels", "min_pixels", "resized_height", "resized_width", "total_pixels")
_COUNT_KEYS = ("nframes", "num_frames")
SAMPLING_KEYS = (
    "fps",
    *_COUNT_KEYS,
    "min_frames",
    "max_frames",
    "video_start",
    "video_end",
    "sample_fps",
    "resample_fps",
)
ANY_AREA = 2**62
MIN_PIXELS_MARGIN = 1.05  # room above min_pixels for rounding to whole tokens
_RESIZE_FRAMES = 8  # at a time
_RATE_KEYS = ("raw_fps", "sample_fps", "fps", "resample_fps")
_KEYS = {"image": SIZE_KEYS[:-1], "video": (*SAMPLING_KEYS, "raw_fps", *SIZE_KEYS)}
_ABOUT_FRAMES = re.compile("frame|fps|pixel|size|height|width|(?<![a-z])(start|end|rate)", re.IGNORECASE)


@dataclass
class Chat:
    """A conversation whose media parts are bare, with each one's data under "source" in `media`."""

    messages: list[Message]
    media: dict[str, list[Part]]

    @classmethod
    def of(cls, messages: object) -> "Chat":
        if not isinstance(messages, Collection) or not len(messages) or not all(map(_is_message, messages)):
            raise TypeError(
                'messages must be one conversation, such as [{"role": "user", "content": ...}]; '
                "call chat_prompt once for each"
            )
        media: dict[str, list[Part]] = {"image": [], "video": []}
        return cls([without_none(one) | {"content": _content(one.get("content"), media)} for one in messages], media)


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message


def without_none(fields: Mapping[str, Any]) -> Part:
    """Drop the unused keys: a dataset's rows hold every key of their column, with None where it is unused."""
    return {key: value for key, value in fields.items() if value is not None}


def _content(content: str | Part | Iterable[Part | str] | None, media: dict[str, list[Part]]) -> str | list[Part]:
    if content is None or isinstance(content, str):
        return content or ""
    parts = []
    for given in [content] if isinstance(content, Mapping) else content:
        part = without_none(given) if isinstance(given, Mapping) else {"text": given}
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
        (source,) = sources
        if isinstance(source, Mapping):  # OpenAI's {"url": ...}, a dataset's {"bytes": ..., "path": ...}, or a part
            inner = without_none(source)
            data = [inner.pop(key) for key in ("bytes", kind, "url", "path") if key in inner]
            part, source = {key: one for key, one in inner.items() if key != "type"} | part, next(iter(data), None)
        _check_keys(part, kind)
        media[kind].append(part | {"source": source})
        parts.append({"type": kind})
    return parts


def _check_keys(part: Part, kind: str) -> None:
    """Refuse an unknown key that seems to ask for other frames or another size, and warn of any other."""
    unknown = sorted(part.keys() - {*_KEYS[kind], "detail", "text"})
    takes = f"{kind} part, which takes {', '.join(_KEYS[kind])}"
    others = _KEYS["video"] if kind == "image" else ()  # some datasets give all their parts the same keys
    if asking := [key for key in unknown if _ABOUT_FRAMES.search(key) and key not in others]:
        raise ValueError(f"{', '.join(asking)} would do nothing in a {takes}; rename or remove it")
    if unknown:
        warnings.warn(f"vlkernels: {', '.join(unknown)} does nothing in a {takes}", stacklevel=7)


def check_text(text: str, processor: ProcessorMixin) -> None:
    """Warn of a `<video>` or `<image>` mark, as datasets have them, if this processor takes it as plain words."""
    placeholders = [getattr(processor, name, None) for name in ("video_token", "image_token")]
    if (tag := re.search("<(video|image)>", text)) and tag[0] not in placeholders:
        warnings.warn(
            f"vlkernels: the text holds a literal {tag[0]}, which the model reads as words and not as the {tag[1]}; "
            f"remove it, and to place a {tag[1]} inside the text, give chat_prompt a part of its own for each",
            stacklevel=5,
        )


def chat_text(processor: ProcessorMixin, question: str) -> str:
    """Return the templated chat that shows one video and asks this."""
    content = [{"type": "video"}, {"type": "text", "text": question}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


class Videos(Protocol):
    """The videos that have been read, for prompts that ask several things about one."""

    def get_or_read(self, source: object, settings_key: str, read: Callable[[], Video], /) -> Video:
        """Return what `read` gives for this path, bytes or list of frames, and this text of the part's other keys."""


class VideosOfOneCall(dict[tuple[object, str], Video]):
    def get_or_read(self, source: object, settings_key: str, read: Callable[[], Video]) -> Video:
        if not isinstance(source, str | bytes | os.PathLike):
            return read()
        if (source, settings_key) not in self:
            self[source, settings_key] = read()
        return self[source, settings_key]


def read_once(part: Part, known: Videos, read: Callable[[], Video]) -> Video:
    """Read a video, unless another part has asked for the same frames of it."""
    if isinstance(part["source"], Video):
        return read()
    return known.get_or_read(part["source"], repr(sorted(item for item in part.items() if item[0] != "source")), read)


def count(part: Part, key: str, default: int, least: int = 1, most: int | None = None) -> int:
    value = part.get(key, default)  # a float if it was computed, or once a table's column lacks a value
    return whole_number(int(value) if isinstance(value, float) and math.isfinite(value) else value, key, least, most)


def area(part: Part, key: str, default: float, least: int = 0) -> float:
    value = part.get(key, default)
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= least:
        raise ValueError(f"{key} must be a number of pixels, at least {least:,}, got {value!r}")
    return float(value)


def has_exact_size(part: Part) -> bool:
    if ("resized_height" in part) != ("resized_width" in part):
        raise ValueError("resized_height and resized_width go together; give both or neither")
    return "resized_height" in part


def frame_limit(part: Part, frames: int, side: int) -> float:
    """Return the most pixels that a part allows each of so many frames. A token is `side` pixels wide."""
    share = area(part, "total_pixels", ANY_AREA, least=1) / frames * 2  # the two frames of a pair count once
    floor = max(side**2, int(MIN_PIXELS_MARGIN * area(part, "min_pixels", 0)))  # which wins over that share
    return min(area(part, "max_pixels", ANY_AREA, least=side**2), max(share, floor))


def asked_size(part: Part, size: Size, least: float, most: float, side: int) -> Size:
    """Return the part's exact size, or else `size` within the part's limits or else these, in whole tokens."""
    if has_exact_size(part):
        exact = count(part, "resized_height", 0), count(part, "resized_width", 0)
        return rounded_size(exact, side, side**2, ANY_AREA)
    if "max_pixels" not in part:
        most = max(most, area(part, "min_pixels", 0))
    most = area(part, "max_pixels", most, least=side**2)
    if (least := area(part, "min_pixels", min(least, most))) > most:
        raise ValueError(f"min_pixels, {least:,.0f}, is over max_pixels, {most:,.0f}; lower it")
    least = max(least, side**2)
    return rounded_size(size, side, least, most)


@dataclass(frozen=True)
class VideoPart:
    """A video part's data, and which of its frames the part asks for."""

    source: File | Video | Sequence[object]
    sampling: Sampling
    images_fps: float  # the rate of frames that have no times of their own
    stated_fps: float | None = None  # the rate that a file is said to have

    @classmethod
    def of(cls, part: Part, settings: BaseVideoProcessor) -> "VideoPart":
        """Read the part's keys. `settings` is the video processor, whose attributes are a file's defaults."""
        source = part["source"] if isinstance(part["source"], Video) else find_clip(part["source"])
        rates = {key: positive(part[key], key) for key in _RATE_KEYS if key in part}
        has_times, counts = isinstance(source, File | Video), [key for key in _COUNT_KEYS if key in part]
        if has_times:
            if counts and (both := [*sorted(rates.keys() & {"fps", "resample_fps"}), *counts[1:]]):
                raise ValueError(f"a video has both {both[0]} and {counts[0]}; keep one, or limit a rate by max_frames")
            rate, images_fps = rates.get("resample_fps") or rates.get("fps") or rates.get("sample_fps"), IMAGES_FPS
        else:  # frames that were sampled before: the other keys give their rate
            rate, images_fps = rates.pop("resample_fps", None), next(iter(rates.values()), IMAGES_FPS)
        start, end = (part.get(key) for key in ("video_start", "video_end"))
        start = None if isinstance(start, Real) and start < 0 else start  # as when a margin was taken from it
        window = seconds(start, "video_start"), seconds(end, "video_end")
        # `fps` and `nframes` give whole groups of the frames that share a patch, as in the loader whose keys they are.
        is_grouped = has_times and "resample_fps" not in part and part.keys() & {"fps", "nframes"}
        group = (getattr(settings, "temporal_patch_size", None) or 1) if is_grouped else 1
        if counts:
            frames = count(part, counts[0], 0, most=MAX_FRAMES)
            sampling = Sampling(
                round(part[counts[0]] / group) * group if group > 1 and frames > 1 else frames, None, *window
            )
            return cls(source, sampling, images_fps, rates.get("raw_fps"))
        most = getattr(settings, "max_frames", None) or MAX_FRAMES
        if rate is None:
            rate, most = _default_sampling(settings, most) if isinstance(source, File) else (None, MAX_FRAMES)
        least = max(1, count(part, "min_frames", getattr(settings, "min_frames", None) or 1, least=0))
        sampling = Sampling(count(part, "max_frames", most, most=MAX_FRAMES), rate, *window, least, group)
        return cls(source, sampling, images_fps, rates.get("raw_fps"))

    def check_rate(self, outline: Outline) -> None:
        """Refuse a stated rate that is far from the file's own, since it was then meant as a rate to sample at."""
        if self.stated_fps and isinstance(self.source, File) and not 0.8 < self.stated_fps / outline.fps < 1.25:
            raise ValueError(
                f"raw_fps, or a dataset's fps column, says that {self.source.name} has {self.stated_fps:g} frames a "
                f"second, but it has {outline.fps:.3g}; remove it or, to take that many, rename it to sample_fps"
            )


def _default_sampling(settings: BaseVideoProcessor, most: int) -> tuple[float | None, int]:
    """Return the rate at which a video processor samples a file, if it has one, and the most frames that it takes."""
    rate, frames = getattr(settings, "fps", None), getattr(settings, "num_frames", None)
    if rate and frames:  # a rate, up to that many frames
        return rate, frames
    return (rate, frames or most) if settings.do_sample_frames else (None, MAX_FRAMES)


def is_processors_pick(part: Part, clip: VideoPart) -> bool:
    """Tell whether the part leaves it to the processor which frames of a file are taken."""
    return isinstance(clip.source, File) and not part.keys() & set(SAMPLING_KEYS)


def picked(clip: Outline, pick: PickFrames | None) -> list[int]:
    if pick is None:
        return list(range(clip.frames))
    height, width = clip.size
    metadata = VideoMetadata(clip.frames, fps=clip.fps, duration=clip.duration, height=height, width=width)
    return [int(number) for number in pick(metadata=metadata)]


def with_own_total(video: Video) -> Video:
    """Count only the frames between the first and last: some processors take the sampled share for the rate."""
    indices = video.metadata["frames_indices"]
    if len(indices) == 1:
        return video
    return replace(video, metadata=video.metadata | {"total_num_frames": round(indices[-1] - indices[0]) + 1})


def outline(video: Video) -> Outline:
    """Describe a loaded video as a clip that can be sampled again."""
    times, (frames, _, height, width) = video.timestamps, video.frames.shape
    step = (times[-1] - times[0]) / max(frames - 1, 1)
    end = min(times[-1] + step, video.metadata.get("duration") or float("inf"))
    return Outline((height, width), times, video.metadata["fps"], max(end, times[-1]))


def resized(frames: Tensor, size: Size, settings: BaseVideoProcessor) -> Tensor:
    """Scale uint8 [frames, 3, height, width] as this video or image processor does, but a few frames at a time."""
    if frames.shape[2:] == size:
        return frames
    scaled, wanted = frames.new_empty((len(frames), 3, *size)), SizeDict(height=size[0], width=size[1])
    for chunk, out in zip(frames.split(_RESIZE_FRAMES), scaled.split(_RESIZE_FRAMES), strict=True):
        out.copy_(BaseVideoProcessor.resize(settings, chunk, wanted, settings.resample))
    return scaled


def resampled(video: Video, choose: Choose, resize: Resize) -> Video:
    numbers, size = choose(outline(video))
    frames = resize(video.frames if len(numbers) == len(video.frames) else video.frames[list(numbers)], size)
    indices = [video.metadata["frames_indices"][number] for number in numbers]
    metadata = video.metadata | {"frames_indices": indices, "height": size[0], "width": size[1]}
    return Video(frames, [video.timestamps[number] for number in numbers], metadata, video.max_pixels)

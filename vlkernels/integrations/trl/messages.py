"""A dataset's row as one conversation, with the media of its columns in their places."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import datasets

from vlkernels.limits import MAX_FRAMES, whole_number
from vlkernels.video.sampling import positive
from vlkernels.video.video import TOKEN_SIDE

MEDIA_COLUMNS = ("image", "images", "video", "videos")
_SOURCES = ("url", "path")  # a part's other keys for its data
_WHICH_FRAMES, _WHICH_SIZE = {"fps", "nframes", "sample_fps"}, {"max_pixels", "resized_height", "resized_width"}

Part = dict[str, Any]


@dataclass(frozen=True)
class FrameOptions:
    """As `load_video`'s, for each video whose part does not say otherwise."""

    frames: int | None
    sample_fps: float | None
    max_pixels: int | None

    def __post_init__(self) -> None:
        if self.frames is not None:
            whole_number(self.frames, "frames", least=1, most=MAX_FRAMES)
        if self.sample_fps is not None:
            positive(self.sample_fps, "sample_fps")
        if self.max_pixels is not None:
            whole_number(self.max_pixels, "max_pixels", least=TOKEN_SIDE**2)

    def applied(self, part: Part) -> Part:
        defaults: Part = {}
        has_rate = self.sample_fps is not None or part.keys() & {*_WHICH_FRAMES, "max_frames"}
        defaults["max_frames" if has_rate else "nframes"] = self.frames
        if not part.keys() & _WHICH_FRAMES and not isinstance(part.get("video"), list):  # frames have no rate to pick
            defaults["fps"] = self.sample_fps
        if not part.keys() & _WHICH_SIZE:
            defaults["max_pixels"] = self.max_pixels
        return _set(defaults) | part


def conversation(row: Mapping[str, Any], options: FrameOptions) -> Any:
    """The row's messages, or its prompt as it is if that is plain text without media.

    A column's media fill the parts that have no data, in order. With no such part they open the first user turn.
    """
    prompt, columns = row["prompt"], {kind: _column(row, kind) for kind in ("video", "image")}
    if isinstance(prompt, str):
        if not any(columns.values()):
            return prompt
        prompt = [{"role": "user", "content": prompt}]
    if not any(columns.values()) and all(isinstance(message.get("content"), str) for message in prompt):
        return prompt
    messages = [{**message, "content": _parts(message.get("content"))} for message in prompt]
    for kind, sources in columns.items():
        _place(messages, kind, sources)
    for part in _of_kind(messages, "video"):
        part.update(options.applied(part))
    return messages


def has_media(prompt: Any) -> bool:
    parts = [] if isinstance(prompt, str) else [part for one in prompt for part in _parts(one.get("content"))]
    return any(part.get("type") != "text" for part in parts)


def undecoded(dataset: Any) -> Any:
    """With the files of its videos in place of the decoders that `datasets` would open for each row."""
    if isinstance(dataset, dict):
        return type(dataset)({name: undecoded(split) for name, split in dataset.items()})
    for name, feature in (getattr(dataset, "features", None) or {}).items():
        listed = getattr(feature, "feature", None)
        if isinstance(video := listed or feature, datasets.Video) and video.decode:
            files = datasets.Video(decode=False)
            dataset = dataset.cast_column(name, datasets.List(files) if listed else files)
    return dataset


def _set(fields: Mapping[str, Any]) -> Part:
    return {key: value for key, value in fields.items() if value is not None}


def _column(row: Mapping[str, Any], kind: str) -> list[Any]:
    several, one = row.get(f"{kind}s"), row.get(kind)
    if several is None:
        return [] if one is None or (isinstance(one, str | list) and not one) else [one]
    return list(several) if isinstance(several, list | tuple) else [several]


def _parts(content: Any) -> list[Part]:
    listed = [content] if isinstance(content, str | Mapping) else content or []
    parts = [_set(part) if isinstance(part, Mapping) else {"text": part} for part in listed]
    return [
        {"type": next((key for key in ("video", "video_url", "image", "image_url") if key in part), "text")} | part
        for part in parts
    ]


def _of_kind(messages: list[Part], kind: str) -> list[Part]:
    return [part for message in messages for part in message["content"] if part["type"].removesuffix("_url") == kind]


def _place(messages: list[Part], kind: str, sources: list[Any]) -> None:
    parts = _of_kind(messages, kind)
    empty = [part for part in parts if not part.keys() & {kind, f"{kind}_url", *_SOURCES}]
    if sources and not parts:
        empty = [{"type": kind} for _ in sources]
        next((one for one in messages if one["role"] == "user"), messages[-1])["content"][:0] = empty
    # Where all the parts have their data, the column is there for the rewards.
    if empty and len(empty) != len(sources):
        raise ValueError(
            f"a prompt has {len(empty)} {kind} parts without data, but its row has {len(sources)} in the columns "
            f"{kind} and {kind}s; give one for each"
        )
    for part, source in zip(empty, sources, strict=False):
        part[kind] = source

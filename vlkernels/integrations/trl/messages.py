"""A dataset's row as one conversation, with the media of its columns in their places."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from transformers import ProcessorMixin

from vlkernels.data.chat_parts import SAMPLING_KEYS, SIZE_KEYS, Part, has_exact_size, without_none
from vlkernels.data.chats import is_templated
from vlkernels.data.video.sampling import positive
from vlkernels.data.video.video import TOKEN_SIDE
from vlkernels.integrations.trl.columns import MediaColumns, Row
from vlkernels.layout.limits import MAX_FRAMES, whole_number
from vlkernels.models.processors import keeps_frames

_SOURCES = ("url", "path")  # a part's other keys for its data
_WHICH_FRAMES = {"fps", "nframes", "num_frames", "sample_fps", "resample_fps"}
# Columns that count as keys of the row's parts. One named fps describes the clip, and is read as raw_fps.
_KEY_COLUMNS = {"video": {*SAMPLING_KEYS, *SIZE_KEYS, "raw_fps"} - {"fps"}, "image": set(SIZE_KEYS) - {"total_pixels"}}
_STREAMED_ROWS = 1000  # in which a stream without a media column must show some media


@dataclass(frozen=True)
class FrameOptions:
    """`load_video`'s options, for each video whose part does not say otherwise. `max_pixels` bounds images too."""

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

    def video_keys(self, part: Part) -> Part:
        has_rate = self.sample_fps is not None or part.keys() & {*_WHICH_FRAMES, "max_frames"}
        keys: Part = {"max_frames" if has_rate else "nframes": self.frames}
        if self.sample_fps is not None and not part.keys() & _WHICH_FRAMES:
            keys |= {"resample_fps": self.sample_fps, "min_frames": 1}
        return without_none(keys if has_exact_size(part) else keys | {"max_pixels": self.max_pixels})

    def image_keys(self, part: Part, processor: Any) -> Part:
        if self.max_pixels is None or has_exact_size(part):
            return {}
        if not keeps_frames(processor):
            return {"max_pixels": self.max_pixels}
        size = processor.image_processor.size  # whose limits `keep_size`, which is for the videos, would lift
        most = part.get("max_pixels", max(min(self.max_pixels, size["longest_edge"]), part.get("min_pixels", 0)))
        return {"max_pixels": most, "min_pixels": min(size["shortest_edge"], most)}


class Conversations:
    """Reads the rows of a run's datasets."""

    def __init__(self, columns: MediaColumns, options: FrameOptions, processor: Any) -> None:
        self._columns, self._options, self._processor = columns, options, processor
        self._is_templated = lru_cache(maxsize=1)(partial(is_templated, processor))  # a group's rows are neighbours

    def of(self, row: Row) -> Any:
        """Return the row's messages, or its prompt as it is if that is text which needs no template.

        A column's media fill the parts that have no data, in order. With no such part they open the first user turn.
        """
        if (prompt := row.get("prompt")) is None:
            raise ValueError(f"each row needs a prompt, as text or as messages; the columns are {list(row)}")
        media = self._columns.media(row)
        if isinstance(prompt, str):
            prompt = self._as_chat(prompt, row, any(media.values()))
        is_text = not any(media.values()) and not has_media(prompt)
        messages = [] if is_text else [{**message, "content": _parts(message.get("content"))} for message in prompt]
        read = {name for kind, sources in media.items() for name in _place(messages, kind, sources)}
        shown = {kind: [_source(part, kind) for part in _of_kind(messages, kind)] for kind in media}
        self._columns.refuse_ignored(row, read, shown)
        for kind in media:
            for part in _of_kind(messages, kind):
                part.update(self._with_keys(part, kind, row))
        return prompt if is_text else messages

    def check_for_media(self, dataset: Any) -> None:
        """Refuse options for frames if no row of the training set has anything that they could apply to."""
        if dataset is None or not (given := list(without_none(vars(self._options)))):
            return
        is_stream, row = not hasattr(dataset, "__len__"), dict[str, Any]()
        for row in islice(dataset, _STREAMED_ROWS if is_stream else None):
            if has_media(self.of(row)) or (is_stream and self._columns.names(row)):
                return
        raise ValueError(
            f"{' and '.join(given)} apply to videos or images, but the training set has none in its prompts or its "
            f"columns, which are {list(row)}; name theirs in media_columns, or leave that out to train on text"
        )

    def _as_chat(self, text: str, row: Row, row_has_media: bool) -> Any:
        """Make a question of a string if the dataset has media, so that its rows of text get the template too."""
        takes_media = isinstance(self._processor, ProcessorMixin) and self._processor.chat_template
        if not row_has_media and not (takes_media and self._columns.names(row)):
            return text
        if not self._is_templated(text):
            return [{"role": "user", "content": text}]
        if row_has_media:
            raise ValueError(
                "a prompt with a video or an image has already been through the chat template; give the bare "
                "question or conversational messages, and the trainer will apply it"
            )
        return text

    def _with_keys(self, part: Part, kind: str, row: Row) -> Part:
        """Add the keys that the part lacks: from its source, then from the row's columns, then from the options."""
        source, allowed = _source(part, kind), _KEY_COLUMNS[kind]
        inner = without_none(source) if isinstance(source, Mapping) else {}
        part = {key: value for key, value in inner.items() if key in allowed | _WHICH_FRAMES} | part
        beside = without_none({key: row.get(key) for key in sorted(allowed)})
        if kind == "image":
            part = beside | part
            return self._options.image_keys(part, self._processor) | part
        if part.keys() & _WHICH_FRAMES:
            beside = {key: value for key, value in beside.items() if key not in _WHICH_FRAMES}
        elif row.get("fps") is not None:
            beside.setdefault("raw_fps", row["fps"])
        return self._options.video_keys(beside | part) | beside | part


def has_media(prompt: Any) -> bool:
    parts = [] if isinstance(prompt, str) else [part for one in prompt for part in _parts(one.get("content"))]
    return any(part.get("type") != "text" for part in parts)


def _parts(content: Any) -> list[Part]:
    listed = [content] if isinstance(content, str | Mapping) else content or []
    parts = [without_none(part) if isinstance(part, Mapping) else {"text": part} for part in listed]
    return [
        {"type": next((key for key in ("video", "video_url", "image", "image_url") if key in part), "text")} | part
        for part in parts
    ]


def _of_kind(messages: list[Part], kind: str) -> list[Part]:
    return [part for message in messages for part in message["content"] if part["type"].removesuffix("_url") == kind]


def _source(part: Part, kind: str) -> Any:
    return next((part[key] for key in (kind, f"{kind}_url", *_SOURCES) if key in part), None)


def _place(messages: list[Part], kind: str, sources: list[tuple[str, Any]]) -> list[str]:
    """Put the columns' media in the parts without data, and return the names of the columns that were used."""
    parts = _of_kind(messages, kind)
    empty = [part for part in parts if _source(part, kind) is None]
    if sources and not parts:
        empty = [{"type": kind} for _ in sources]
        next((one for one in messages if one["role"] == "user"), messages[-1])["content"][:0] = empty
    if not empty:  # all the parts have their data, so a column is there for the rewards
        return []
    if len(empty) != len(sources):
        raise ValueError(
            f"a prompt has {len(empty)} {kind} parts without data, but its row has {len(sources)} in its columns; "
            f"give one for each, in a column named {kind} or {kind}s or in media_columns"
        )
    for part, (_, source) in zip(empty, sources, strict=True):
        part[kind] = source
    return [name for name, _ in sources]

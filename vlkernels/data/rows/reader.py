"""A dataset's row as one conversation, with its media in their places, and its solution."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from typing import Any, TypeVar, cast

from PIL import ImageOps
from transformers import ProcessorMixin

from vlkernels.data import chats
from vlkernels.data.chat_parts import Chat, Message, Part, Processor, without_none
from vlkernels.data.frame_settings import WHICH_FRAMES, FrameSettings
from vlkernels.data.options import RowOptions
from vlkernels.data.rows import features, names, turns
from vlkernels.data.rows.columns import MediaColumns, is_stored_file
from vlkernels.data.rows.names import Row, cell
from vlkernels.data.rows.paths import files_of, path_of, resolved
from vlkernels.data.rows.splits import TableRows
from vlkernels.data.video.images import opened_image
from vlkernels.data.video.sources import MissingVideoError, is_file, is_present

Rows = TypeVar("Rows")

_KINDS = ("video", "image")
_STREAMED_ROWS = 1000  # in which a stream without a media column must show some media
_NAMED_ROWS = 10  # of those that cannot be read


@dataclass(frozen=True)
class Example:
    """One row, read.

    Attributes:
        chat: the prompt as `chat_prompt` takes it, or as text if it needs no chat template.
        media: the videos and then the images of `chat`, each as {"type": kind, kind: source} with its keys.
        answer: the assistant's turn that the row gives as right, with its thought, if there is one.
        row: the row's columns, with `prompt`, `solution` and `media` added. Its images are still files.
        image_columns: those that `columns` opens.
    """

    chat: str | list[Message]
    media: list[Part]
    answer: Message | None
    row: dict[str, Any]
    image_columns: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        """A name for each of `media`: its path, or that of its first frame."""
        firsts = (next(files_of(part), None) for part in self.media)
        return [path_of(first) or f"<{type(first).__name__}>" for first in firsts]

    def columns(self) -> dict[str, Any]:
        """Return the row for reward functions, in which a column of type Image holds Pillow images."""
        return self.row | {name: _opened(self.row[name]) for name in self.image_columns}


class RowReader:
    """Reads the rows of a run's datasets. It opens no media file.

    Args:
        options: the user's choices.
        processor: the model's processor or tokenizer. It may be set later, but before the first row is read.
    """

    def __init__(self, options: RowOptions | None = None, processor: Processor | None = None) -> None:
        self.options, self.processor = options or RowOptions(), cast(Processor, processor)
        self._columns = MediaColumns(self.options.media_columns)
        self._opened_columns: set[str] = set()  # which `datasets` would have given as Pillow images
        self._edges: chats.TemplateEdges | None = None
        self._checked_roles: set[tuple[str, ...]] = set()

    @property
    def frame_settings(self) -> FrameSettings:
        given = {name: getattr(self.options, name) for name in ("frames", "sample_fps", "max_pixels")}
        return FrameSettings.of(self.processor, **given)

    @property
    def keep_size(self) -> bool:
        """The `keep_size` with which `chat_prompt` is to read these rows."""
        return self.frame_settings.keeps_size(self.processor)

    def processor_to_save(self) -> Processor:
        """Return a copy of the processor from which `chat_prompt` makes this run's prompts, once saved and loaded."""
        return self.frame_settings.recorded_in(self.processor)

    def undecoded(self, dataset: Rows) -> Rows:
        """Note a dataset's typed columns, and return a copy that gives their files and does not open them."""
        if isinstance(dataset, dict):
            return cast(Rows, type(dataset)({name: self.undecoded(split) for name, split in dataset.items()}))
        if not hasattr(dataset, "cast_column"):  # not from `datasets`
            return dataset
        files, typed = features.undecoded(dataset)
        for column, feature in typed.items():
            self._columns.typed[name := names.standard_name(column)] = feature._type.lower()
            if feature._type == "Image" and feature.decode:
                self._opened_columns.add(name)
        return files if typed else dataset

    def read(self, given: Row) -> Example:
        """Find the row's prompt, media and solution, or raise a ValueError that says what is amiss."""
        row = names.with_standard_names(given)
        roots, media_names = self._roots(row), self._columns.names(row)
        row |= {name: resolved(row[name], roots) for name in media_names}
        column, prompt, last_turn = self._prompt(row)
        media = self._columns.media(row)
        messages, used = self._messages(prompt, row, media, roots)
        shown = {kind: [part[kind] for part in turns.of_kind(messages, kind)] for kind in _KINDS}
        self._columns.refuse_ignored(row, {column.partition(".")[0], names.FILE, *used}, shown, roots)

        parts = [part for kind in _KINDS for part in turns.of_kind(messages, kind)]
        solution, answer = self._solution(row, last_turn)
        added = {"prompt": prompt, "media": row.get("media", [*shown["video"], *shown["image"]])}
        # Every row of a dataset has this column or none has, and then a reward can say that it is missing.
        if self.options.solution_column or any(name.partition(".")[0] in row for name in names.WITH_SOLUTIONS):
            added["solution"] = solution
        opened = [name for name in row if name in self._opened_columns]
        if row.get(names.PLACE):  # as `datasets` gives the images of a folder
            opened += [name for name, source in media["image"] if is_stored_file(source)]
        chat = messages if turns.has_media(messages) else self._text_chat(prompt, row)
        return Example(chat, parts, answer, {**given, **row, **added}, tuple(dict.fromkeys(opened)))

    def check(
        self,
        dataset: Iterable[Row] | None,
        allow_missing: bool = False,
        needs_media: bool = True,
        visit: Callable[[Example], object] = id,
    ) -> list[str]:
        """Read a dataset's rows before the first step, and return the files that they name but that do not exist.

        A stream is read only up to its first media, and so is a dataset that holds its media itself.

        Args:
            allow_missing: return the missing files, and do not raise a MediaError that names them all.
            needs_media: refuse options for frames if no row has anything that they could apply to.
            visit: is called with each row that has been read.
        """
        if dataset is None or isinstance(dataset, str):
            return []
        if isinstance(dataset, dict):
            return [file for split in dataset.values() for file in self.check(split, allow_missing, needs_media, visit)]
        given = [name for name in ("frames", "sample_fps", "max_pixels") if getattr(self.options, name) is not None]
        is_stream = not hasattr(dataset, "__len__") and not isinstance(dataset, TableRows)
        if is_stream and not (given and needs_media):
            return []
        faults, paths, columns, has_media = [], dict[str, None](), list[str](), False
        for index, row in enumerate(islice(dataset, _STREAMED_ROWS if is_stream else None)):
            columns = list(row)
            try:
                example = self.checked(row)
            except ValueError as error:
                faults.append(f"{names.place_of(row, index)}: {error}")
                continue
            visit(example)
            files = [path_of(file) for part in example.media for file in files_of(part)]
            paths |= dict.fromkeys(filter(None, files))
            has_media |= bool(files) or (is_stream and bool(self._columns.names(example.row)))
            if (is_stream and has_media) or (files and not paths):
                break
        if faults:
            more = [f"and {len(faults) - _NAMED_ROWS:,} more rows; `vlkernels check` lists them all"]
            raise ValueError("\n".join(faults[:_NAMED_ROWS] + more * (len(faults) > _NAMED_ROWS)))
        if given and needs_media and not has_media:
            raise ValueError(
                f"{' and '.join(given)} apply to videos or images, but the training set has none in its prompts or its "
                f"columns, which are {columns}; name theirs in media_columns, or leave that out to train on text"
            )
        missing = [path for path in paths if not is_present(path)]
        if missing and not allow_missing:
            raise MissingVideoError(
                f"{len(missing):,} of the dataset's {len(paths):,} files are missing; fetch them, give the folder "
                "where their paths start as media_root, or pass skip_bad_media:\n" + "\n".join(missing)
            )
        return missing

    def checked(self, row: Row) -> Example:
        """Read a row, and raise what `chat_prompt` would for its keys and its roles."""
        example = self.read(row)
        if not isinstance(example.chat, str):
            messages = Chat.of(example.chat).messages if example.media else example.chat
            if (roles := tuple(message["role"] for message in messages)) not in self._checked_roles:
                chats.check_turns(self.processor, messages, {})
                self._checked_roles.add(roles)
        return example

    def _roots(self, row: Row) -> list[str]:
        """List where a relative path may start. The last is the working directory."""
        if self.options.media_root is not None:
            return [os.path.abspath(os.path.expanduser(self.options.media_root))]
        if origin := row.get(names.FILE):
            return [origin if os.path.isdir(origin) else os.path.dirname(origin), ""]
        return [""]

    def _prompt(self, row: Row) -> tuple[str, str | list[Message], Message | None]:
        """Return the prompt's column, the prompt, and the assistant's last turn if that is no part of the prompt.

        A column named `prompt` is taken as TRL takes it: text stays text, and every turn is given to the model.
        """
        chosen = self.options.prompt_column
        wanted = (names.standard_name(chosen),) if chosen else names.PROMPTS
        if (column := next((name for name in wanted if cell(row, name) is not None), None)) is None:
            if empty := [name for name in wanted if name in row]:
                raise ValueError(f"each row needs a prompt, but its column {empty[0]} is empty; fill or remove the row")
            raise ValueError(
                f"each row needs a prompt, in a column named {' or '.join(wanted)}, but the columns are "
                f"{[name for name in row if name not in (names.FILE, names.PLACE)]}; name its column in prompt_column"
            )
        prompt, is_trls = cell(row, column), column == "prompt"
        system = (None if is_trls else cell(row, "system")) or self.options.system_prompt
        if isinstance(prompt, str):
            if (is_trls and not system) or not self.processor.chat_template or self._is_templated(prompt):
                return column, prompt, None
            prompt = [{"role": "user", "content": prompt}] if is_trls else _question_turns(prompt, row)
        messages = turns.standard_turns(prompt)
        last_turn = messages.pop() if not is_trls and messages[-1]["role"] == "assistant" else None
        asked = [message["content"] for message in messages if message["role"] != "system"]
        if not is_trls and all(map(names.is_empty, asked)):
            raise ValueError(f"the column {column} has no question; fill it, or remove the row")
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return column, messages, last_turn

    def _solution(self, row: Row, last_turn: Message | None) -> tuple[object, Message | None]:
        """Return what a reward compares with, and the turn that supervised tuning learns."""
        chosen = self.options.solution_column and names.standard_name(self.options.solution_column)
        if chosen and chosen not in row and chosen.partition(".")[0] not in row:
            raise ValueError(f"solution_column names {chosen}, but the columns are {list(row)}")
        wanted = (chosen,) if chosen else ("solution",) if "solution" in row and not last_turn else names.SOLUTIONS
        solution = next((cell(row, name) for name in wanted if cell(row, name) is not None), None)
        if last_turn is not None:
            return turns.text_of(last_turn) if solution is None and not chosen else solution, last_turn
        if solution is None:
            return None, None
        is_listed = isinstance(solution, list) and isinstance(solution[0], str | Mapping)
        best = solution[0] if is_listed else solution
        if isinstance(best, Mapping) and "role" in best:  # TRL's `completion`
            return turns.text_of(dict(best)), dict(best)
        thought = next((cell(row, name) for name in names.THOUGHTS if isinstance(cell(row, name), str)), "")
        thought = f"<think>{thought}</think>" if thought and "<think>" not in thought else thought
        return solution, {"role": "assistant", "content": f"{thought}\n{best}" if thought else str(best)}

    def _messages(
        self, prompt: str | list[Message], row: Row, media: Mapping[str, list[tuple[str, object]]], roots: list[str]
    ) -> tuple[list[Message], set[str]]:
        """Return the prompt as turns of parts, with all its media, and the names of the columns that gave those."""
        if isinstance(prompt, str):
            if any(media.values()) and self._is_templated(prompt):
                raise ValueError(
                    "a prompt with a video or an image has already been through the chat template; give the bare "
                    "question or conversational messages, and the trainer will apply it"
                )
            prompt = [{"role": "user", "content": prompt}]
        messages = [{**message, "content": turns.parts_of(message["content"])} for message in prompt]
        for part in (part for kind in _KINDS for part in turns.of_kind(messages, kind)):
            part["type"] = part["type"].removesuffix("_url")
            if key := turns.source_key(part):
                part[part["type"]] = resolved(part.pop(key), roots)
        if self._columns.names(row) and (marks := turns.marks_in(messages)):
            kinds = {mark: mark for mark in marks if not turns.of_kind(messages, mark)}
            if marks == {"image"} and media["video"] and not media["image"]:  # LLaVA-Video marks a video so
                kinds = {} if turns.has_media(messages) else {"image": "video"}
            if kinds:
                turns.open_marks(messages, kinds)
        used = set()
        for kind in _KINDS:
            if turns.fill(messages, kind, [source for _, source in media[kind]]):
                used |= {name for name, _ in media[kind]}
            for part in turns.of_kind(messages, kind):
                part.update(self._with_keys(part, kind, row))
        return messages, used

    def _text_chat(self, prompt: str | list[Message], row: Row) -> str | list[Message]:
        """Make a question of a string if the dataset has media, so that its rows of text get the template too."""
        takes_media = isinstance(self.processor, ProcessorMixin) and self.processor.chat_template
        if isinstance(prompt, str) and takes_media and self._columns.names(row) and not self._is_templated(prompt):
            return [{"role": "user", "content": prompt}]
        return prompt

    def _with_keys(self, part: Part, kind: str, row: Row) -> Part:
        """Add the keys that the part lacks: from its source, then from the row's columns, then from the options."""
        part = dict(part)
        if isinstance(source := part.get(kind), Mapping):  # a whole part, or a stored file
            inner = without_none(source)
            data = [inner.pop(key) for key in ("bytes", kind, f"{kind}_url", "url", "path") if key in inner]
            part = inner | part | {kind: data[0] if data else source}
        nested = row.get("chat_template_kwargs")  # where ms-swift has such keys
        beside = {key: value for key in sorted(names.KEYS[kind]) if (value := cell(row, key)) is not None}
        if isinstance(nested, Mapping):
            allowed = names.KEYS[kind] | ({"fps"} if kind == "video" else set())
            beside |= {key: value for key, value in without_none(nested).items() if key in allowed}
        if part.keys() & WHICH_FRAMES:
            beside = {key: value for key, value in beside.items() if key not in WHICH_FRAMES}
        elif kind == "video" and cell(row, "fps") is not None:
            beside.setdefault("raw_fps", row["fps"])
        beside = without_none({key: _number(value, key) for key, value in beside.items()})
        return self.frame_settings.applied(beside | part, kind, self.processor)

    def _is_templated(self, text: str) -> bool:
        if self._edges is None:
            self._edges = chats.TemplateEdges.of(self.processor)
        return self._edges.match(text)


def _question_turns(question: str, row: Row) -> list[Message]:
    """Make turns of a question, with the row's earlier exchanges before it and its options after it."""
    options = cell(row, "options") or []
    if isinstance(options, Mapping):
        options = [f"{letter}. {text}" for letter, text in without_none(options).items()]
    lines = [options] if isinstance(options, str) else list(map(str, options))
    if "\n".join(lines) not in question:
        question = "\n".join([question, *lines])
    history = cell(row, "history") or []
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise ValueError(f"the column history must hold pairs of a question and its answer, got {str(history)[:80]}")
    texts = [*(text for pair in history for text in pair), question]
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]


def _number(value: object, key: str) -> object:
    """Return a key column's number, which may be written as text, or None for NaN."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(f"the column {key.removeprefix('raw_')} must hold a plain number, such as 12.5, got {value!r}")
    return None if names.is_empty(value) else value


def _opened(value: object) -> object:
    """Open stored files as `datasets` would have, each in its own mode."""
    if isinstance(value, list):
        return list(map(_opened, value))
    if not is_stored_file(value) or not is_file(file := next(files_of(value))):
        return value
    with opened_image(file, "an image") as image:
        return ImageOps.exif_transpose(image)

"""From a generation's rows to its prompts: reading the rows, loading their files ahead, and skipping bad ones."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from vlkernels.data.rows import Example, MediaError, RowReader, names
from vlkernels.data.rows.paths import files_of
from vlkernels.data.video.images import read_image
from vlkernels.data.video_cache import VideoCache, version_of
from vlkernels.distributed.consistency import failing_together
from vlkernels.distributed.objects import all_gather_objects
from vlkernels.integrations.trl.prompts import SKIPPED, PromptMaker, placeholder_request
from vlkernels.integrations.trl.ranks import ContextRanks
from vlkernels.integrations.trl.video_order import video_key
from vlkernels.training.prompt_loader import Messages, Prompt, PromptLoader, PromptRequest

if TYPE_CHECKING:
    from PIL.Image import Image
    from trl import GRPOTrainer

Row = Mapping[str, Any]


@dataclass
class LoadedRows:
    """This rank's rows while they are sampled and rewarded. Each list has an entry for each row."""

    examples: list[Example]
    columns: list[dict[str, Any]]  # for the reward functions
    requests: list[PromptRequest]
    loader: PromptLoader
    prompts: dict[str, Prompt] = field(default_factory=dict)  # by key; at first only those with media

    @property
    def is_skipped(self) -> list[bool]:
        return [request.key == SKIPPED for request in self.requests]


class Intake:
    """Loads the generations of one trainer. All ranks call `start`, `load` and `observe` together.

    Args:
        cache_bytes: for decoded videos, on this rank.
        skips: whether a row whose file cannot be read is left out. Otherwise it ends the run.
    """

    def __init__(
        self, trainer: GRPOTrainer, reader: RowReader, ranks: ContextRanks, cache_bytes: int, skips: bool
    ) -> None:
        self._trainer, self._reader, self._ranks, self._skips = trainer, reader, ranks, skips
        self._cache, self.maker = VideoCache(cache_bytes), PromptMaker(trainer, reader)
        self._ahead: PromptLoader | None = None  # of the next generation in training
        self.checked_keys: list[int | None] = []  # the `video_key` of each training row that `check` has read
        self.skipped: list[str] = []  # why each file that was skipped cannot be read

    def check(self, dataset: Iterable[Row] | dict[str, Iterable[Row]] | None, is_for_training: bool) -> None:
        """Name every missing file and unreadable row. Without a column of prompts, an environment makes them."""
        if isinstance(dataset, dict):
            for split in dataset.values():
                self.check(split, is_for_training)
            return
        if dataset is None or (self._trainer.environment_factories and self._lacks_prompts(dataset)):
            return
        if not self._trainer._is_vlm:  # say first that it cannot take media, if the rows have any
            for row in islice(dataset, 1):
                self.maker.request(self._read(row).chat, row)
        keys = self.checked_keys if is_for_training else []
        if missing := self._reader.check(
            dataset, self._skips, is_for_training, lambda one: keys.append(video_key(one))
        ):
            self._warn(f"{len(missing):,} files are missing, so their rows will be skipped:\n" + "\n".join(missing))

    def video_keys(self, dataset: Iterable[Row]) -> list[int | None]:
        return [video_key(self._read(row)) for row in dataset]

    def start(self, rows: Sequence[Row]) -> None:
        """Begin to decode the files of the next generation in training."""
        self._ahead, requests = self._new_loader(), []
        for row in rows:
            with suppress(Exception):  # `load` raises it on all ranks, if the row's turn comes
                example = self._read(row)
                requests.append(self.maker.request(example.chat, row))
                if example.image_columns:
                    _opening_columns(example, self._ahead)
                if self._trainer.log_completions and self._trainer.log_multimodal:
                    opening_images(requests[-1], self._ahead)
        self._ahead.start(requests)

    def stop(self) -> None:
        if self._ahead is not None:
            self._ahead.cancel()
        self._ahead = None

    def load(self, rows: Sequence[Row], is_training: bool) -> LoadedRows:
        """Read the rows, and wait for their prompts that have media."""
        loader = None
        if is_training:
            loader, self._ahead = self._ahead, None
        errors: dict[str, MediaError] = {}
        with failing_together(self._ranks.world):
            examples = [self._read(row) for row in rows]
            requests = [self.maker.request(one.chat, row) for one, row in zip(examples, rows, strict=True)]
            loaded = LoadedRows(examples, [], requests, loader or self._new_loader())
            for example, request in zip(examples, requests, strict=True):
                try:
                    loaded.columns.append(_columns_of(example, loaded.loader))
                except MediaError as error:
                    loaded.columns.append(example.row)
                    errors[request.key] = error
        self._fetch(loaded, errors)
        return loaded

    def observe(self, loaded: LoadedRows, chats: Sequence[Messages | str]) -> None:
        """Load the prompts again, now that the environments have added their first observations to them."""
        with failing_together(self._ranks.world):
            for row, (chat, request) in enumerate(zip(chats, loaded.requests, strict=True)):
                if request.key != SKIPPED:
                    loaded.requests[row] = self.maker.request(chat, loaded.columns[row])
        self._fetch(loaded, {})

    def prompts_of(self, loaded: LoadedRows) -> list[Prompt]:
        """Return each row's prompt. Those of text are made now, on this rank alone."""
        for request in loaded.requests:
            if request.key not in loaded.prompts:
                loaded.prompts[request.key] = self.maker.of_text(request)
        return [loaded.prompts[request.key] for request in loaded.requests]

    def shown_to_trl(self, row: Row, loaded: LoadedRows, index: int) -> Row:
        """Return the row from which TRL takes the prompt, and the keywords of an environment's `reset`."""
        example, columns = loaded.examples[index], loaded.columns[index]
        shown = _WithoutImages({name: value for name, value in columns.items() if name in row})
        if self._trainer.environment_factories is None:
            shown["prompt"] = columns["prompt"]
        elif example.media:
            shown.update(prompt=example.chat, media=columns["media"])
        elif not self._environment_gives_prompt(list(row)):
            shown["prompt"] = example.chat
        return shown

    def is_conversational(self, dataset: Iterable[Row]) -> bool:
        """Tell whether the first row's prompt gets the chat template."""
        return not isinstance(self._read(next(iter(dataset))).chat, str)

    def _lacks_prompts(self, dataset: Iterable[Row]) -> bool:
        return self._environment_gives_prompt(list(next(iter(dataset), ())))

    def _read(self, row: Row) -> Example:
        if self._environment_gives_prompt(list(row)):
            row = {**row, "prompt": [{"role": "user", "content": ""}]}
        return self._reader.read(row)

    def _environment_gives_prompt(self, columns: Sequence[str]) -> bool:
        if self._trainer.environment_factories is None or self._reader.options.prompt_column:
            return False
        return not {names.standard_name(column) for column in columns} & set(names.PROMPTS)

    def _new_loader(self) -> PromptLoader:
        return PromptLoader(self.maker.with_media, self._cache, self._ranks.cp, self._ranks.world)

    def _fetch(self, loaded: LoadedRows, errors: dict[str, MediaError]) -> None:
        """Fill in the prompts. A row that is bad for one rank is so for all, since a group may span CP groups."""
        for key, result in loaded.loader.get(loaded.requests).items():
            if isinstance(result, MediaError):
                errors[key] = result
            else:
                loaded.prompts[key] = result
        errors = {key: one for theirs in all_gather_objects(errors, self._ranks.world) for key, one in theirs.items()}
        if errors and not self._skips:
            first = next(iter(errors.values()))
            raise MediaError(f"{first}. With skip_bad_media, the run goes on without such rows") from first
        for reason in dict.fromkeys(map(str, errors.values())):
            if reason not in self.skipped:
                self.skipped.append(reason)
                self._warn(f"skipping a row: {reason}")
        loaded.requests = [
            placeholder_request(one.environment) if one.key in errors else one for one in loaded.requests
        ]

    def _warn(self, message: str) -> None:
        if self._trainer.accelerator.is_main_process:
            warnings.warn(f"vlkernels: {message}", stacklevel=1)


def opening_images(request: PromptRequest, loader: PromptLoader) -> Future[list[Image]]:
    """Begin to open a prompt's images, for the log of completions."""
    key = request.key, *map(version_of, request.images)
    return loader.on_thread(key, lambda: [read_image(source, "an image") for source in request.images])


def _opening_columns(example: Example, loader: PromptLoader) -> Future[dict[str, Any]]:
    """Begin to open the images that a row's columns hold for the rewards, once for all the rows that have them."""
    key = tuple((name, *map(version_of, files_of(example.row[name]))) for name in example.image_columns)
    is_known = not any(None in column for column in key)
    return loader.on_thread(key if is_known else object(), example.columns)


def _columns_of(example: Example, loader: PromptLoader) -> dict[str, Any]:
    if not example.image_columns:
        return example.row
    opened = _opening_columns(example, loader).result()
    return example.row | {name: deepcopy(opened[name]) for name in example.image_columns}  # a reward may draw on them


class _WithoutImages(dict[str, Any]):
    """A row that denies having images when TRL asks, or it would make float pixels for each completion."""

    def __contains__(self, name: object) -> bool:
        return name not in ("image", "images") and super().__contains__(name)

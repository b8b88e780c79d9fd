"""The media in TRL's table of completions: images as they are, and videos by name."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.objects import all_gather_objects
from vlkernels.integrations.trl.intake import LoadedRows, opening_images
from vlkernels.training.prompt_loader import Messages

if TYPE_CHECKING:
    from trl import GRPOTrainer

_LONGEST_NAME = 4096  # a longer string is the data itself


def log_media(trainer: GRPOTrainer, loaded: LoadedRows, world: Communicator | None) -> None:
    """Add a column with the names of each row's files, and its images where TRL keeps them."""
    if not (trainer.log_completions and trainer._is_vlm):
        return
    trainer._log_completion_extra("media_files", [", ".join(example.names) for example in loaded.examples])
    if trainer.log_multimodal:
        own = [opening_images(request, loaded.loader).result() for request in loaded.requests]
        images = [one for theirs in all_gather_objects(own, world) for one in theirs]
        if any(images) or trainer._logs["images"]:
            trainer._logs["images"].extend(images)


def without_pixels(messages: Messages | str) -> Messages | str:
    """Put a name in place of each part's data, since TRL gathers the messages from all ranks and writes them out."""
    if isinstance(messages, str):
        return messages
    return [
        {**message, "content": [_named(part) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def _named(part: object) -> object:
    if not isinstance(part, Mapping):
        return part
    return {**part, **{kind: _name(part[kind]) for kind in ("video", "image") if part.get(kind) is not None}}


def _name(source: object) -> str:
    if isinstance(source, str | os.PathLike) and len(name := os.fsdecode(source)) < _LONGEST_NAME:
        return name
    return f"<{type(source).__name__}>"

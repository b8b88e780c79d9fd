"""From a row's conversation to its prompt, with the template and the tools that TRL would use."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any
from unittest import mock

import torch
from datasets.fingerprint import Hasher
from trl.trainer.grpo_trainer import GRPOTrainer

from vlkernels.data import chats, turns
from vlkernels.data.chat_parts import Chat
from vlkernels.data.rows import RowReader, has_media
from vlkernels.data.video_cache import HeldVideos
from vlkernels.models.processors import keeps_frames
from vlkernels.training.prompt_loader import Messages, Prompt, PromptRequest

SKIPPED = "skipped"  # the key of the prompt that holds the place of a row whose file cannot be read


class PromptMaker:
    """Makes the prompts and the later turns of one trainer."""

    def __init__(self, trainer: GRPOTrainer, reader: RowReader) -> None:
        self._trainer, self._reader = trainer, reader
        # The worker threads' own, since a tokenizer that is in use cannot take other padding settings. It applies the
        # frame settings to parts that have not come from the dataset, too.
        self._processor = deepcopy(reader.processor_to_save()) if trainer._is_vlm else reader.processor

    def request(self, chat: Messages | str, row: Mapping[str, Any]) -> PromptRequest:
        """Describe a row's conversation for the loader, or refuse media that this run could not use."""
        environment = row.get("environment") if self._trainer._multi_environment else None
        key = Hasher.hash((chat, environment))
        if not has_media(chat):
            return PromptRequest(key, chat, environment=environment)
        self._check_media_support()
        media = Chat.of(chat).media
        videos, images = ([part["source"] for part in media[kind]] for kind in ("video", "image"))
        return PromptRequest(key, chat, videos, images, environment)

    def with_media(self, request: PromptRequest, videos: HeldVideos) -> Prompt:
        """Decode and tokenise a request that has media. Worker threads call this."""
        template = self._template()
        if tools := self._tools(request.environment):
            template["tools"] = tools
        return dict(chats.chat_prompt(self._processor, request.chat, True, self._reader.keep_size, template, videos))

    def of_text(self, request: PromptRequest) -> Prompt:
        """Tokenise a request without media, by TRL's own code."""
        trainer = self._trainer
        if not isinstance(request.chat, str):
            chats.check_turns(trainer.processing_class, request.chat, self._template())
        with mock.patch.object(trainer, "_batch_environments", [request.environment], create=True):
            ids, _, _ = GRPOTrainer._tokenize_prompts(trainer, [request.chat])
        return {"input_ids": torch.as_tensor(ids[0])[None]}

    def turn(self, messages: Messages, videos: HeldVideos) -> turns.Turn:
        """Read tools' results that hold images or videos."""
        self._check_media_support()
        turn = turns.read_turn(self._processor, messages, self._reader.keep_size, self._template(), videos)
        return turn.after_stop_token()

    def _template(self) -> dict[str, object]:
        trainer = self._trainer
        return (
            {"chat_template": trainer.chat_template} if trainer.chat_template else {}
        ) | trainer.chat_template_kwargs

    def _tools(self, environment: str | None) -> list[object]:
        trainer = self._trainer
        return trainer.tools if trainer.environment_factories is None else trainer._env_tools.get(environment, [])

    def _check_media_support(self) -> None:
        trainer = self._trainer
        if not trainer._is_vlm:
            raise ValueError(
                "a prompt has a video or an image, which needs a model with a tower and its processor; "
                "if a column's media are for the rewards alone, pass media_columns=[]"
            )
        if not trainer.use_vllm or trainer.rollout_func is not None:
            return
        if trainer.vllm_mode == "server":
            raise ValueError("vlkernels does not support vllm_mode='server' with videos or images; use 'colocate'")
        if trainer.tools:
            raise ValueError(
                "vlkernels does not support use_vllm with both tools and videos or images, since vLLM would tokenise "
                "the sampled text again; set use_vllm=False"
            )
        if not keeps_frames(trainer.processing_class):
            raise ValueError(
                "vlkernels can give vLLM the videos and images of a tuned family's processor only, not those of "
                f"{type(trainer.processing_class).__name__}; set use_vllm=False, or sample in a rollout_func"
            )


def placeholder_request(environment: str | None) -> PromptRequest:
    """Return a short prompt of text for a skipped row, since TRL's batches have fixed sizes."""
    return PromptRequest(SKIPPED, [{"role": "user", "content": "?"}], environment=environment)

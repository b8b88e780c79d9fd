"""Images and videos in tools' results. TRL's loop calls the tools and joins the ids, and the pixels travel beside."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image

from vlkernels.data.turns import Turn, joined
from vlkernels.data.video.sources import MediaError
from vlkernels.data.video.video import Video
from vlkernels.training.prompt_loader import Messages, Prompt

Part = dict[str, Any]
Tool = Callable[..., Any]


class _HiddenParts(list[Part]):
    """A result with media, which looks empty to TRL. It would make float pixels of each image for every turn."""

    def __init__(self, parts: list[Part]) -> None:
        super().__init__()
        self.parts = parts


class ToolTurns:
    """The episodes of this rank's rows during one run of TRL's tool loop.

    Args:
        prompts: each row's.
        completions, completion_ids: TRL's lists of each row's messages and ids, which its loop updates in place.
        read_turn: makes the tokens and pixels of some tool messages.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        completions: list[Messages],
        completion_ids: list[list[int]],
        read_turn: Callable[[Messages], Turn],
    ) -> None:
        self._prompts, self._completions, self._completion_ids = prompts, completions, completion_ids
        self._read_turn = read_turn
        self._episodes = list(prompts)  # each up to the end of its last turn
        self._proposed: dict[int, tuple[Part, Prompt]] = {}  # by row, the last message of a new turn, and the episode

    def wrapped(self, tool: Tool) -> Tool:
        """Return the tool, with its media read at once. So a stretch that the video lacks is the tool's own error."""

        def call(**arguments: object) -> object:
            return self._checked(tool(**arguments))

        async def call_async(**arguments: object) -> object:
            return self._checked(await tool(**arguments))

        return call_async if inspect.iscoroutinefunction(tool) else call

    def propose(self, messages: Messages, text_ids: Callable[[Messages], list[int]]) -> list[int]:
        """Return the ids of a row's newest tool messages. TRL takes them back if the completion gets too long."""
        row = next(row for row, said in enumerate(self._completions) if said[-1] is messages[-1])
        hidden = [message for message in messages if isinstance(message["content"], _HiddenParts)]
        for message in hidden:
            message["content"] = message["content"].parts
        turn = self._read_turn(messages) if hidden else Turn({"input_ids": torch.tensor([text_ids(messages)])})
        known = self._episodes[row]["input_ids"].shape[1] - self._prompts[row]["input_ids"].shape[1]
        reply = torch.tensor(self._completion_ids[row][known:], dtype=torch.int64)
        self._proposed[row] = messages[-1], joined(self._episodes[row], reply, turn)
        return turn.inputs["input_ids"][0].tolist()

    def accept(self) -> list[int]:
        """Keep the proposed turns that TRL has kept, and return their rows in order."""
        rows = [row for row, (last, _) in self._proposed.items() if any(one is last for one in self._completions[row])]
        for row in rows:
            self._episodes[row] = self._proposed[row][1]
        self._proposed = {}
        return rows

    def episode(self, row: int) -> Prompt:
        return self._episodes[row]

    def completion_length(self, row: int) -> int:
        return self._episodes[row]["input_ids"].shape[1] - self._prompts[row]["input_ids"].shape[1]

    def _checked(self, result: object) -> object:
        listed = result if isinstance(result, list) else [result]
        if not any(map(_is_media, listed)):
            return result
        parts = [_as_part(item) for item in listed]
        with _warning_of_mistakes():
            self._read_turn([{"role": "tool", "content": parts}])
        return _HiddenParts(parts)


def _is_media(item: object) -> bool:
    if isinstance(item, Mapping):
        return item.get("type") in ("image", "video", "image_url", "video_url")
    return isinstance(item, Image.Image | Video)


def _as_part(item: object) -> Part:
    if isinstance(item, Image.Image):
        return {"type": "image", "image": item}
    if isinstance(item, Video):
        return {"type": "video", "video": item}
    return dict(item) if isinstance(item, Mapping) and "type" in item else {"type": "text", "text": str(item)}


@contextmanager
def _warning_of_mistakes() -> Iterator[None]:
    """TRL shows a tool's error to the policy alone. One that is not about the file may be the tool's own mistake."""
    try:
        yield
    except MediaError:
        raise
    except Exception as error:
        warnings.warn(f"vlkernels: a tool's result cannot be shown, so its call has failed: {error}", stacklevel=1)
        raise

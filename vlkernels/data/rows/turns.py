"""A row's turns as `role` and `content`, and the places of its videos and images among them."""

import json
import re
from collections.abc import Mapping, Sequence

from vlkernels.data.chat_parts import Message, Part, without_none
from vlkernels.data.rows.paths import SOURCE_KEYS

_ROLES = (
    {"human": "user"}
    | dict.fromkeys(("gpt", "bot", "model"), "assistant")
    | dict.fromkeys(("observation", "tool_response", "function_response"), "tool")
)
_TURN_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
_MARK = re.compile("<(video|image)>")


def standard_turns(turns: object) -> list[Message]:
    """Read turns of `role` and `content`, or of `from` and `value`, with the roles of any common format."""
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, Mapping) for turn in turns):
        raise ValueError(f"a prompt must be text or a list of turns, got {str(turns)[:80]}")
    messages: list[Message] = []
    for turn in turns:
        message = {_TURN_KEYS.get(key.strip().lower(), key): value for key, value in without_none(turn).items()}
        if not isinstance(message.get("role"), str):
            raise ValueError(f"a turn must have role and content, or from and value; got the keys {list(turn)}")
        role = message["role"].strip().lower()
        if _ROLES.get(role, role) == "user" and "content" not in message:
            raise ValueError("a user's turn has no content or value; fill it, or remove the row")
        message = {"content": ""} | message | {"role": _ROLES.get(role, role)}
        if isinstance(message["content"], int | float):
            message["content"] = str(message["content"])
        if role not in ("tool_call", "function_call"):
            messages.append(message)
            continue
        if not messages or messages[-1]["role"] != "assistant":  # a call belongs to the assistant's turn
            messages.append({"role": "assistant", "content": ""})
        call = json.loads(message["content"]) if isinstance(message["content"], str) else message["content"]
        messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", []), {"type": "function", "function": call}]
    return messages


def parts_of(content: str | Part | Sequence[Part | str] | None) -> list[Part]:
    """Return a content as new parts, each with its type."""
    listed = [content] if isinstance(content, str | Mapping) else content or []
    parts = [without_none(part) if isinstance(part, Mapping) else {"text": part} for part in listed]
    return [{"type": next((key for key in SOURCE_KEYS[:4] if key in part), "text")} | part for part in parts]


def has_media(chat: str | Sequence[Message]) -> bool:
    parts = [] if isinstance(chat, str) else [part for message in chat for part in parts_of(message.get("content"))]
    return any(part["type"] != "text" for part in parts)


def text_of(message: Message) -> str:
    return "".join(part.get("text", "") for part in parts_of(message["content"]))


def of_kind(messages: list[Message], kind: str) -> list[Part]:
    return [part for message in messages for part in message["content"] if part["type"].removesuffix("_url") == kind]


def source_key(part: Part) -> str | None:
    return next((key for key in SOURCE_KEYS if key in part), None)


def marks_in(messages: Sequence[Message]) -> set[str]:
    """Return the kinds that a `<video>` or an `<image>` asks for. One in an assistant's turn is only text."""
    return {kind for message in messages if message["role"] != "assistant" for kind in _MARK.findall(text_of(message))}


def open_marks(messages: list[Message], kinds: Mapping[str, str]) -> None:
    """Replace each mark that `kinds` lists by a part without data, of the kind that it gives."""
    for message in (message for message in messages if message["role"] != "assistant"):
        parts = []
        for part in message["content"]:
            if part["type"] != "text":
                parts.append(part)
                continue
            for index, piece in enumerate(re.split(f"<({'|'.join(kinds)})>", part["text"])):
                if index % 2:
                    parts.append({"type": kinds[piece]})
                elif piece:
                    parts.append({"type": "text", "text": piece})
        message["content"] = parts


def fill(messages: list[Message], kind: str, sources: list[object]) -> bool:
    """Put the columns' media in the parts without data, and tell whether any was used.

    With no part of their kind, they open the first user turn.
    """
    parts = of_kind(messages, kind)
    empty = [part for part in parts if source_key(part) is None]
    if sources and not parts:
        empty = [{"type": kind} for _ in sources]
        next((message for message in messages if message["role"] == "user"), messages[-1])["content"][:0] = empty
    if not empty:  # all the parts have their data, so a column is there for the rewards
        return False
    if len(empty) != len(sources):
        raise ValueError(
            f"a prompt has {len(empty)} {kind} parts without data, but its row has {len(sources)} in its columns; "
            f"give one for each such part or <{kind}> mark, in a column named {kind} or {kind}s or in media_columns"
        )
    for part, source in zip(empty, sources, strict=True):
        part[kind] = source
    return True

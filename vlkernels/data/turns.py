"""Episodes of several turns. Ids are joined and never tokenised again, so a policy trains on what it sampled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vlkernels.data import chats
from vlkernels.data.chat_parts import Processor, Videos
from vlkernels.models.processors import keeps_frames
from vlkernels.packing.encoded import EncodedPixels
from vlkernels.packing.frames import Frames
from vlkernels.packing.media_prompts import SAMPLED_MASK, TOKEN_TYPES

Prompt = dict[str, Any]

_PER_TOKEN = {"input_ids": 0, "attention_mask": 1} | dict.fromkeys((*TOKEN_TYPES, SAMPLED_MASK), 0)  # and defaults
_GRIDS = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}
_REPLY = "vlkernelsreply"  # an assistant's text, to be found again in the templated chat
_EXCHANGE = ({"role": "user", "content": "Go on."}, {"role": "assistant", "content": _REPLY})


@dataclass(frozen=True)
class Turn:
    """What comes between two replies of the policy."""

    inputs: Prompt  # a processor's output, whose per-token tensors are [1, the turn's tokens]
    closing: int = 0  # how many of those tokens end the reply before it
    axes: Mapping[str, int] = field(default_factory=dict)  # along which each tensor lists the media; by default 0

    def after_stop_token(self) -> "Turn":
        """Return the turn for a reply that has ended itself."""
        return Turn(_from_token(self.inputs, self.closing), 0, self.axes)


def append_turn(
    processor: Processor,
    prompt: Mapping[str, Any],
    loss_mask: Tensor | None,
    reply: Tensor | Sequence[int],
    messages: Sequence[Mapping[str, Any]],
    keep_size: bool,
    template: Mapping[str, Any],
) -> tuple[Prompt, Tensor]:
    """See `vlkernels.append_turn`."""
    if not isinstance(prompt, Mapping) or "input_ids" not in prompt:
        raise TypeError(f"prompt must be a processor's output, chat_prompt or append_turn, got {type(prompt).__name__}")
    if isinstance(reply, str):
        raise TypeError("reply must be the 1-D token ids of one sample, got text; pass the ids as they were sampled")
    shape, sampled = tuple(torch.as_tensor(prompt["input_ids"]).shape), torch.as_tensor(reply, device="cpu")
    if len(shape) != 2 or shape[0] != 1:
        raise ValueError(f"the prompt's input_ids must be [1, tokens], got {shape}; call append_turn for each episode")
    if sampled.ndim != 1 or not len(sampled) or sampled.is_floating_point():
        raise ValueError(
            f"reply must be the 1-D token ids of one sample, got {sampled.dtype} of shape {tuple(sampled.shape)}"
        )
    if prompt.get("position_ids") is not None:
        raise ValueError("the prompt has position_ids, which append_turn cannot extend; leave them out")
    mask = torch.zeros(shape[1]) if loss_mask is None else torch.as_tensor(loss_mask, device="cpu")
    if mask.shape != shape[1:]:
        raise ValueError(
            f"loss_mask has shape {tuple(mask.shape)}, but the prompt has {shape[1]} tokens; pass the mask that came "
            "with this prompt, or None for the first turn"
        )
    turn = read_turn(processor, messages, keep_size, template) if len(messages) else Turn({})
    if turn.closing and sampled[-1] == turn.inputs["input_ids"][0, turn.closing - 1]:
        turn = turn.after_stop_token()
    # The stock model takes neither the mark nor such a reply, so other episodes are left without it.
    placeholders = {getattr(processor, f"{kind}_token_id", None) for kind in ("image", "video")}
    marks_reply = not keeps_frames(processor) and not placeholders.isdisjoint(sampled.tolist())
    episode = joined(prompt, sampled, turn, marks_reply)
    extended = torch.zeros(episode["input_ids"].shape[1], dtype=torch.bool)
    extended[: len(mask)] = mask != 0
    extended[len(mask) : len(mask) + len(sampled)] = True
    return episode, extended


def read_turn(
    processor: Processor,
    messages: Sequence[Mapping[str, Any]],
    keep_size: bool,
    template: Mapping[str, Any],
    known: Videos | None = None,
) -> Turn:
    """Return what the template puts from the end of an assistant's text, through `messages`, to its next text."""
    if isinstance(messages, str | Mapping):
        raise TypeError('messages must be a list, such as [{"role": "tool", "content": ...}]')
    whole = dict(chats.chat_prompt(processor, [*_EXCHANGE, *messages], True, keep_size, template, known))
    tokenizer, ids = getattr(processor, "tokenizer", processor), whole["input_ids"][0].tolist()
    start = next(count for count in range(len(ids) + 1) if _REPLY in tokenizer.decode(ids[:count]))
    closing = next(count for count in range(1, len(ids)) if tokenizer.decode(ids[start : start + count]).strip())
    axes = {}
    if any(_is_float_pixels(value) for value in whole.values()):  # each processor has its own layout, so ask it
        doubled = [{**one, "content": _doubled(one["content"])} for one in messages]
        twice = chats.chat_prompt(processor, [*_EXCHANGE, *doubled], True, keep_size, template, known)
        tensors = [name for name, value in whole.items() if isinstance(value, Tensor) and name not in _PER_TOKEN]
        axes = {name: _longer_axis(whole[name], twice[name]) for name in tensors}
    return Turn(_from_token(whole, start), closing, axes)


def joined(prompt: Mapping[str, Any], reply: Tensor, turn: Turn, marks_reply: bool = True) -> Prompt:
    """Return the prompt, then the ids that the policy sampled, then the turn. Uint8 pixels are listed, not copied.

    With `marks_reply`, a placeholder's id in the reply is read as text when a generic model samples the next reply.
    """
    before, after = ({name: one for name, one in part.items() if one is not None} for part in (prompt, turn.inputs))
    episode = before | after
    for name in before.keys() & after.keys() - _PER_TOKEN.keys():
        if isinstance(after[name], Frames):
            episode[name] = [*_clips(before[name], before[_GRIDS[name]]), *after[name].clips()]
        else:
            episode[name] = _concatenated(name, before[name], after[name], turn.axes.get(name, 0))
    middle = {"input_ids": reply[None]} | ({SAMPLED_MASK: torch.ones_like(reply[None])} if marks_reply else {})
    pieces = before, middle, {"input_ids": reply[None, :0]} | after
    for name in (episode | middle).keys() & _PER_TOKEN.keys():
        episode[name] = torch.cat([_per_token(piece, name) for piece in pieces], 1)
    return episode


def _per_token(inputs: Mapping[str, Any], name: str) -> Tensor:
    if name in inputs:
        return torch.as_tensor(inputs[name]).to("cpu", torch.int64)
    return torch.full(torch.as_tensor(inputs["input_ids"]).shape, _PER_TOKEN[name])


def _from_token(inputs: Prompt, first: int) -> Prompt:
    return {name: value[:, first:] if name in _PER_TOKEN else value for name, value in inputs.items()}


def _clips(pixels: Tensor | list[Tensor], grids: Tensor) -> Sequence[Tensor]:
    """List each image's or video's own pixels."""
    if isinstance(pixels, list):
        return pixels
    if isinstance(pixels, Frames):
        return pixels.clips()
    if len(grids) == 1:
        return [pixels]
    if isinstance(pixels, EncodedPixels):
        raise ValueError("append_turn cannot add media to an encode_prompt of several clips; pass the prompt as it was")
    return pixels.split(grids.prod(1).tolist())


def _concatenated(name: str, before: Tensor | list[object], after: Tensor | list[object], axis: int) -> object:
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return [*before, *after]
    others = [tuple(size for place, size in enumerate(one.shape) if place != axis) for one in (before, after)]
    if others[0] != others[1]:
        raise ValueError(
            f"the turn's {name} of shape {tuple(after.shape)} cannot follow the prompt's of {tuple(before.shape)}; "
            "this processor pads its media to one size, so give all turns the same size and number of frames"
        )
    return torch.cat([before, after.to(before.device)], axis)


def _is_float_pixels(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 2


def _doubled(content: object) -> object:
    return [*content, *content] if isinstance(content, list | tuple) else content


def _longer_axis(once: Tensor, twice: Tensor) -> int:
    return next((axis for axis, size in enumerate(once.shape) if twice.shape[axis] > size), 0)

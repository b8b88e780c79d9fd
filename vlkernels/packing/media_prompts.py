"""A prompt with media, for a generic model.

Nothing is known of how such a model lays out its pixels, so only its own forward can turn them into features, and only
for the whole prompt. To packing, that prompt is one clip, with a feature for each of its placeholders.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_numpy
from vlkernels.packing.architecture import Vocabulary
from vlkernels.packing.clips import Clip, ClipSet, place_of
from vlkernels.packing.digests import Digests
from vlkernels.packing.encoded import EncodedPixels
from vlkernels.packing.tokens import FEATURE, POSITION, text_tokens

TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
SAMPLED_MASK = "sampled_mask"  # [1, tokens] in an episode: 1 where the policy sampled, which is text whatever its id
# The others of a processor's outputs that are not about the media.
_NOT_MEDIA = {
    *("input_ids", "attention_mask", "position_ids", "labels", "video_metadata"),
    *("assistant_masks", "special_tokens_mask", "offset_mapping", SAMPLED_MASK, *TOKEN_TYPES),
}


class MediaPrompt(Clip):
    """The start of a sequence, up to the first scored token after its last placeholder, and its media.

    Args:
        ids: [tokens].
        placeholders: the places in `ids` that take features.
        types: the processor's token types by name, [tokens] each.
        positions: [tokens + 1, 3] that the caller gave, with those of the next token last; None for the model's own.
        media: the processor's other outputs, as it returned them.
    """

    def __init__(
        self,
        ids: Ints,
        placeholders: Ints,
        types: Mapping[str, Ints],
        positions: Ints | None,
        media: Mapping[str, object],
    ) -> None:
        self.ids, self.placeholders, self.types, self.positions = ids, placeholders, types, positions
        self.media = {name: _as_tensors(media[name]) for name in sorted(media)}
        self._tensors = [tensor for value in self.media.values() for tensor in _tensors_in(value)]
        pixels = max(self._tensors, key=lambda t: (isinstance(t, EncodedPixels), t.requires_grad, t.numel()))
        super().__init__((1, 1, len(placeholders)), pixels, self._digest_of_all)

    @property
    def place(self) -> tuple[Any, ...]:
        return self._description, *map(place_of, self._tensors)

    def same_as(self, other: Clip) -> bool:
        if not isinstance(other, MediaPrompt) or self._description != other._description:
            return False
        pairs = zip(self._tensors, other._tensors, strict=True)
        return all(torch.equal(mine, theirs.to(mine.device)) for mine, theirs in pairs)

    def __reduce__(self) -> tuple[Any, ...]:
        media = {name: mapped(value, lambda tensor: tensor.detach().cpu()) for name, value in self.media.items()}
        return MediaPrompt, (self.ids, self.placeholders, self.types, self.positions, media)

    @cached_property
    def _description(self) -> bytes:
        """A digest of all but the tensors' values."""
        layout = {name: mapped(value, lambda t: (t.shape, t.dtype)) for name, value in self.media.items()}
        digest = xxhash.xxh3_128(repr((layout, list(self.types))).encode())
        for values in (self.ids, self.placeholders, *self.types.values(), self.positions):
            digest.update(b"" if values is None else values.tobytes())
        return digest.digest()

    def _digest_of_all(self) -> bytes:
        digest = xxhash.xxh3_128(self._description)
        for tensor in filter(Tensor.numel, self._tensors):
            rows = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
            digest.update(Digests(rows, [len(rows)]).of(0))
        return digest.digest()


def read_media_prompt(
    name: str,
    ids: Ints,
    length: int,
    scored: Ints,
    types: Mapping[str, Ints],
    positions: Ints | None,
    inputs: Mapping[str, object],
    vocabulary: Vocabulary,
) -> list[Clip]:
    """Return the media prompt that a sequence starts with, or nothing if it is all text.

    Args:
        name: what errors call the sequence.
        ids: [tokens], without padding.
        length: how many of them are the prompt.
        scored: the indexes of the tokens that the policy sampled. They are always text.
        types: the processor's token types by name, [tokens] each.
        positions: [tokens, 3], if the caller gave any.
        inputs: the processor's output, for what it says of the media.
    """
    is_sampled = np.isin(np.arange(len(ids)), scored)
    placeholders = np.flatnonzero(np.isin(ids, [vocabulary.image, vocabulary.video]) & ~is_sampled)
    media = media_in(inputs)
    if not media and not len(placeholders):
        if positions is not None and (positions != positions[:, :1]).any():
            raise ValueError(f"{name} has no media, but its position_ids differ between their axes; leave them out")
        return []
    if not media:
        raise ValueError(
            f"{name} has {len(placeholders)} placeholders of images or videos that are not scored, but no pixels; "
            "pass the processor's whole output, with the pixels of every turn"
        )
    if not len(placeholders):
        cause = (
            "its ids have no placeholder for them; put the media in the messages, and make the ids with the processor"
            if max(vocabulary.image, vocabulary.video) >= 0
            else "this model's config names no image_token_id or video_token_id, so vlkernels can run it on text only"
        )
        raise ValueError(f"{name} has {', '.join(media)}, but {cause}")

    types = {key: np.where(is_sampled, 0, values)[:length] for key, values in types.items()}
    prompt = MediaPrompt(ids[:length], placeholders, types, _with_next(positions, length, name), media)
    if isinstance(prompt.pixels, EncodedPixels):
        return [_encoded(prompt, name)]
    return [prompt]


def media_in(inputs: Mapping[str, object]) -> dict[str, Any]:
    """Return what a processor's output says of its media. That is nothing unless it has pixels."""
    media = {key: value for key, value in inputs.items() if value is not None and key not in _NOT_MEDIA}
    tensors = [(key, tensor) for key, value in media.items() for tensor in _tensors_in(_as_tensors(value))]
    return media if any("pixel" in key or (t.is_floating_point() and t.ndim > 1) for key, t in tensors) else {}


def describe_generic(
    name: str, ids: Ints, prompts: Sequence[Clip], positions: Ints | None, vocabulary: Vocabulary, clips: ClipSet
) -> Ints:
    """Do as `describe_tokens`. After media, a token's position is its index, until the model has given its own."""
    tokens, is_text = text_tokens(ids, 0), np.ones(len(ids), dtype=bool)
    for prompt in prompts:
        assert isinstance(prompt, MediaPrompt)
        tokens[prompt.placeholders, FEATURE] = clips.add(prompt) + np.arange(len(prompt.placeholders))
        is_text[prompt.placeholders] = False
    vocabulary.check(ids[is_text], name)
    if positions is not None and not prompts:
        tokens[:, POSITION] = positions
    return tokens


def mapped(value: object, function: Callable[[Tensor], object]) -> Any:
    """Apply the function to each tensor in one of a processor's outputs."""
    if isinstance(value, list | tuple):
        return type(value)(mapped(part, function) for part in value)
    return function(value) if isinstance(value, Tensor) else value


def _tensors_in(value: object) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(value, found.append)
    return found


def _as_tensors(value: object) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_as_tensors, value))
    return torch.as_tensor(value) if isinstance(value, np.ndarray) else value


def _with_next(positions: Ints | None, length: int, name: str) -> Ints | None:
    """Return the prompt's given positions, and those of the token after it."""
    if positions is None:
        return None
    if (np.diff(positions[length:], axis=0) != 1).any():
        raise ValueError(f"the position_ids of {name} do not count up by one after its prompt; leave them out")
    following = positions[length] if length < len(positions) else np.full(3, positions.max() + 1)
    return np.vstack([positions[:length], following])


def _encoded(given: MediaPrompt, name: str) -> MediaPrompt:
    """Read a prompt from `encode_prompt`, whose features also hold the ids that they were made with."""
    (features,) = given.pixels.clips  # type: ignore[attr-defined]
    ids = to_numpy(features.levels[-1])[:, 0]
    if not np.array_equal(given.ids[: len(ids)], ids) or given.grid != features.grid:
        raise ValueError(f"{name} was encoded with other ids; pass encode_prompt's result as it is")
    prompt = MediaPrompt(ids, given.placeholders, {}, None, {"encoded": features.nothing})
    prompt.features, prompt.fingerprint = features, features.fingerprint
    return prompt

"""The one reader: from a batch, a processor's output or a trainer's sequence to prompts and samples."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import xxhash

from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.batches import Warn, is_placed_as_text, read_batch, read_positions
from vlkernels.packing.clips import Clip, ClipSet, read_integers, read_media, read_seconds
from vlkernels.packing.media_prompts import TOKEN_TYPES, read_media_prompt
from vlkernels.packing.pack import NO_ROW, Pack
from vlkernels.packing.prompt import Prompt
from vlkernels.packing.sample import Sample, pack_samples

Inputs = Mapping[str, Any]  # a processor's output, or the keywords of a model's call


class SampleReader:
    """Holds each distinct clip and each distinct prompt that it reads once, for as long as it lives."""

    def __init__(self, architecture: Architecture, warn: Warn = warnings.warn) -> None:
        self.architecture, self._warn, self._clips = architecture, warn, ClipSet(architecture.geometry)
        self._prompts: dict[tuple[object, ...], Prompt] = {}
        self._group_prompts: dict[Hashable, Prompt] = {}

    def prompt(self, inputs: Inputs, name: str) -> Prompt:
        """Read and check a processor's output for one prompt. Its token types may end before its ids do."""
        batch = read_batch(inputs, name, self.architecture, self._clips, self._warn, pads_types=True)
        if len(batch.prompts) != 1:
            raise ValueError(
                f"{name} holds {len(batch.prompts)} sequences with tokens; call the processor once for each prompt"
            )
        batch.prompts[0].masked_clips = batch.masked_clips
        return batch.prompts[0]

    def sequence(
        self,
        name: str,
        ids: Ints,
        scored: Ints,
        media: Inputs,
        attention_mask: object = None,
        positions: object = None,
        group: Hashable | None = None,
    ) -> Sample:
        """Read a whole sequence, and find its prompt among those read before. It is matched to its clips when packed.

        Args:
            name: what an error calls it.
            ids: [tokens].
            scored: ascending indexes into `ids` of the tokens whose log-probs are wanted.
            media: the processor's output, of which the ids, the mask and the positions are not read.
            attention_mask: [tokens], 0 at the padding on either side.
            positions: as the model's `position_ids` for a batch of one.
            group: equal for sequences that are likely to have one prompt. That is checked, and only saves time.
        """
        real = _real_part(name, len(ids), scored, attention_mask)
        types = {key: self._types(media, key, ids, real)[real] for key in TOKEN_TYPES if media.get(key) is not None}
        axes, _ = read_positions(positions, (1, len(ids)), self.architecture)
        given = None if axes is None else axes[:, 0, real].T  # [tokens, 3]
        ids, scored, likely = ids[real], scored - real.start, self._group_prompts.get(group)
        length = self._prompt_length(ids, scored, types.get("mm_token_type_ids"), likely)

        if self.architecture.is_generic:
            images = read_media_prompt(name, ids, length, scored, types, given, media, self.architecture.vocabulary)
            prompt = Prompt(ids[:length], None, images)
            given = None if images else given  # the `MediaPrompt` has them
        else:
            marks = types.get("mm_token_type_ids")
            images, videos = read_media(media, self.architecture.geometry)
            prompt = Prompt(ids[:length], None if marks is None else marks[:length], images, videos)
            prompt.seconds = read_seconds(media, len(videos), self.architecture)
            if given is None and (images or videos) and is_placed_as_text(marks, self.architecture, self._warn):
                given = np.arange(len(ids))[:, None].repeat(3, axis=1)
        prompt.positions = None if given is None else given[:length]
        prompt = self._first_like(prompt, likely)
        if group is not None and (likely is None or length < len(likely.ids)):
            self._group_prompts[group] = prompt
        return Sample(prompt, ids[length:].copy(), scored, None if given is None else given[length:].copy())

    def _types(self, media: Inputs, key: str, ids: Ints, real: slice) -> Ints:
        """Return a token type for each of `ids`. The given ones may end early, and then lack the left padding too."""
        types, vocabulary = read_one_sequence(media[key], key), self.architecture.vocabulary
        if (missing := len(ids) - len(types)) < 0:
            raise ValueError(f"{key} has {len(types)} tokens, but input_ids has {len(ids)}; truncate them together")
        left = min(real.start, missing)
        if left and np.isin(ids, [vocabulary.image, vocabulary.video]).argmax() == (types != 0).argmax():
            left = 0  # they already mark the first placeholder
        return np.concatenate([np.zeros(left, types.dtype), types, np.zeros(missing - left, types.dtype)])

    def _prompt_length(self, ids: Ints, scored: Ints, types: Ints | None, likely: Prompt | None) -> int:
        """Find where the prompt ends: at the first scored token after all that may be an image or a video."""
        vocabulary = self.architecture.vocabulary
        is_media = (ids == vocabulary.image) | (ids == vocabulary.video)
        if self.architecture.is_generic:
            is_media[scored], closing = False, 0
        else:
            if types is not None:
                is_media[scored] = False
                is_media |= types != 0
            closing = 1  # the token after a span of placeholders says whether it is whole
        shortest = len(ids) - int(is_media[::-1].argmax()) + closing if is_media.any() else 1
        length = int(min(scored[scored >= shortest][:1], default=len(ids)))
        if likely and shortest <= len(likely.ids) < length and np.array_equal(ids[: len(likely.ids)], likely.ids):
            return len(likely.ids)  # as when a trainer masks the start of a completion, or all of it
        return length

    def _first_like(self, prompt: Prompt, likely: Prompt | None) -> Prompt:
        """Return the earliest prompt with these tokens and pixels."""
        prompt.images = self._distinct(prompt.images, likely.images if likely else ())
        prompt.videos = self._distinct(prompt.videos, likely.videos if likely else ())
        arrays = prompt.ids, prompt.types, prompt.positions
        digests = (None if values is None else xxhash.xxh3_128_digest(values.ravel().data) for values in arrays)
        media = (tuple(part) for part in (prompt.images, prompt.videos, prompt.seconds))
        return self._prompts.setdefault((*digests, *media), prompt)

    def _distinct(self, clips: Sequence[Clip], likely: Sequence[Clip]) -> list[Clip]:
        return [self._clips.first_like(clip, guess) for clip, guess in zip_longest(clips, likely[: len(clips)])]


def read_prompts(prompts: Sequence[Inputs], architecture: Architecture, warn: Warn) -> list[Prompt]:
    reader = SampleReader(architecture, warn)
    return [reader.prompt(inputs, f"prompt {index}") for index, inputs in enumerate(prompts)]


class PackedBatch(NamedTuple):
    pack: Pack
    rows: Ints  # [batch, length] the index in the pack of each token, or NO_ROW at padding


def pack_batch(inputs: Inputs, architecture: Architecture, min_tokens: int, warn: Warn) -> PackedBatch:
    """Pack a padded or flattened batch, as the stock forward takes it. Each sequence is a sample that is all prompt."""
    batch = read_batch(inputs, "the batch", architecture, ClipSet(architecture.geometry), warn)
    packed = pack_samples([Sample(prompt) for prompt in batch.prompts], architecture, min_tokens)
    for clip in batch.masked_clips:
        packed.pack.clips.add(clip)
    rows = np.full(batch.is_real.shape, NO_ROW)
    rows[batch.is_real] = np.concatenate([np.empty(0, dtype=np.int64), *packed.rows])
    return PackedBatch(packed.pack, rows)


def read_one_sequence(values: object, name: str) -> Ints:
    """Read [tokens] or [1, tokens] integers as [tokens]."""
    array = read_integers(values, name)
    if array.shape[:-1] not in ((), (1,)) or not array.ndim:
        raise ValueError(f"{name} must be one sequence's, got shape {array.shape}; pass each sequence by itself")
    return array.ravel()


def _real_part(name: str, tokens: int, scored: Ints, attention_mask: object) -> slice:
    """Return the part of a sequence between its padding."""
    if attention_mask is None:
        return slice(0, tokens)
    mask = read_one_sequence(attention_mask, "attention_mask")
    if len(mask) != tokens:
        raise ValueError(f"attention_mask has shape {mask.shape}, but {name} has {tokens} tokens; pad them together")
    start, count = int(np.append(mask != 0, True).argmax()), np.count_nonzero(mask)
    if not mask[start : start + count].all():
        raise ValueError(
            f"{name} has zeros between the ones of its attention_mask; remove those tokens and their pixels"
        )
    if len(padding := scored[mask[scored] == 0]):
        raise ValueError(
            f"{name} scores {len(padding)} padding tokens, the first at token {padding[0]} of {tokens}; "
            "pad the loss mask with False, on the same side as input_ids"
        )
    return slice(start, start + count)

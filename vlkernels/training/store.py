"""A trainer's rows as samples, with each distinct image and video held once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from vlkernels.layout.spans import Ints
from vlkernels.models import architecture_of
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import Clip, ClipSet, read_integers
from vlkernels.packing.media_prompts import TOKEN_TYPES, media_in
from vlkernels.packing.processors import kept_pixels
from vlkernels.packing.sample import Sample
from vlkernels.runtime.trajectories import read_trajectory

_PIXELS = ("pixel_values", "pixel_values_videos")
_GRIDS = ("image_grid_thw", "video_grid_thw")


class SampleStore:
    """The rows of one generation. It holds their clips for as long as it lives, so make a new one for the next.

    Args:
        model: the model's Transformers config, or its `Architecture`.
        dtype: the tower's, to hold float pixels in. By default they are held as they come, without a copy.
    """

    def __init__(self, model: Any, dtype: torch.dtype | None = None) -> None:
        self.architecture = model if isinstance(model, Architecture) else architecture_of(model)
        self._clips, self._dtype, self._numbers = ClipSet(self.architecture.geometry), dtype, count()

    def read(
        self,
        ids: Any,
        loss_mask: Any,
        media: Mapping[str, Any] | None = None,
        *,
        attention_mask: Any = None,
        positions: Any = None,
    ) -> Sample:
        """One row, with all its turns.

        Args:
            ids: [tokens], with the placeholders expanded.
            loss_mask: True at each token to score, unshifted. A shorter one covers the row's last tokens, as a
                response's mask does.
            media: a processor's output, a `chat_prompt` or a `video_prompt`, of which only the pixels, the grids and
                `mm_token_type_ids` are read. The types may end with the prompt. The pixels may be a list with each
                clip's own. For a generic model, all that the processor said of the media is read.
                None for a row of text.
            attention_mask: [tokens], 0 at the padding on either side.
            positions: [tokens], or [3 or 4, tokens] for M-RoPE, in place of those that the ids and grids give.
        """
        ids, marks, media = _one_row(ids, "ids"), _one_row(loss_mask, "loss_mask"), media or {}
        is_generic = self.architecture.is_generic
        row = {name: media.get(name) for name in (media_in(media) if is_generic else _GRIDS)}
        row |= {name: self._held(media.get(name)) for name in _PIXELS}
        row |= {"input_ids": ids, "attention_mask": attention_mask}
        marks = np.pad(marks, (max(0, len(ids) - len(marks)), 0))
        for name in (name for name in TOKEN_TYPES if media.get(name) is not None):
            types = _one_row(media[name], name)
            if len(types) < len(ids) and attention_mask is not None:  # of the prompt, without the row's left padding
                types = np.pad(types, (_left_padding(ids, types, attention_mask, self.architecture), 0))
            row[name] = np.pad(types, (0, max(0, len(ids) - len(types))))
        if not is_generic and "mm_token_type_ids" not in row and len(marks) == len(ids):
            # A placeholder's id that the policy sampled is text.
            vocabulary = self.architecture.vocabulary
            row["mm_token_type_ids"] = ((ids == vocabulary.image) + 2 * (ids == vocabulary.video)) * (marks == 0)
        if positions is not None:
            row["position_ids"] = read_integers(positions, "positions")[..., None, :]
        sample = read_trajectory(row, marks, next(self._numbers), self.architecture)
        return replace(sample, images=self._distinct(sample.images), videos=self._distinct(sample.videos))

    def group_key(self, sample: Sample, prompt_length: int | None = None) -> bytes:
        """For `assign_groups`, where rows carry no id: a digest of the prompt's ids and pixels, equal in any process.

        By default the prompt ends at the first scored token.
        """
        prompt = sample.ids[: min([*sample.scored[:1], len(sample.ids)]) if prompt_length is None else prompt_length]
        digest, vocabulary = xxhash.xxh3_128(prompt.tobytes()), self.architecture.vocabulary
        if self.architecture.is_generic:  # its media are one clip
            digest.update(b"".join(clip.fingerprint for clip in sample.images))
            return digest.digest()
        for token, clips in ((vocabulary.image, sample.images), (vocabulary.video, sample.videos)):
            patches = np.count_nonzero(prompt == token) * self._clips.merge**2
            for clip in clips:
                if patches > 0:  # or it belongs to a later turn
                    digest.update(clip.fingerprint)
                patches -= clip.grid[0] * clip.pair_patches
        return digest.digest()

    def _held(self, pixels: Any) -> Any:
        if isinstance(pixels, list | tuple):
            return [self._held(part) for part in pixels] or None
        if isinstance(pixels, Tensor) and pixels.is_floating_point():
            return kept_pixels(pixels, self._dtype or pixels.dtype)
        return pixels

    def _distinct(self, clips: Sequence[Clip]) -> list[Clip]:
        return [self._clips.first_like(clip) for clip in clips]


def _one_row(values: Any, name: str) -> Ints:
    row = read_integers(values, name)
    if row.shape[:-1] not in ((), (1,)) or not row.ndim:
        raise ValueError(f"{name} must be one row's, got shape {row.shape}; read each row by a call of its own")
    return row.ravel()


def _left_padding(ids: Ints, types: Ints, attention_mask: Any, architecture: Architecture) -> int:
    """How much of it `types` lack: none if they already mark the row's first placeholder."""
    vocabulary, real = architecture.vocabulary, _one_row(attention_mask, "attention_mask") != 0
    first = np.isin(ids, [vocabulary.image, vocabulary.video]).argmax()
    return 0 if first == (types != 0).argmax() else min(int(real.argmax()), len(ids) - len(types))

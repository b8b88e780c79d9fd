"""A trainer's sequences as samples, with each distinct prompt, image and video held once."""

from collections.abc import Hashable, Mapping
from itertools import count
from typing import TYPE_CHECKING

import numpy as np
import torch
import xxhash
from numpy.typing import ArrayLike
from torch import Tensor

from vlkernels.models import architecture_of
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.arguments import read_loss_mask
from vlkernels.packing.clips import kept_pixels, read_integers
from vlkernels.packing.prompt import Prompt
from vlkernels.packing.reading import SampleReader, read_one_sequence
from vlkernels.packing.sample import Sample

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_PIXELS = ("pixel_values", "pixel_values_videos")


class SampleStore:
    """The sequences of one generation. It holds their clips for as long as it lives, so make a new one for the next.

    Args:
        model: the model's Transformers config, or its `Architecture`.
        dtype: the tower's, to hold float pixels in. By default they are held as they come, without a copy.
    """

    def __init__(self, model: "PreTrainedConfig | Architecture", dtype: torch.dtype | None = None) -> None:
        self.architecture = model if isinstance(model, Architecture) else architecture_of(model)
        self._reader, self._dtype, self._numbers = SampleReader(self.architecture), dtype, count()

    def read(
        self,
        ids: ArrayLike,
        loss_mask: ArrayLike,
        media: Mapping[str, object] | None = None,
        *,
        attention_mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        group: Hashable | None = None,
    ) -> Sample:
        """Read one sequence, with all its turns. Sequences with equal prompts get the same prompt object.

        Args:
            ids: [tokens], with the placeholders expanded.
            loss_mask: True at each token to score, unshifted. A shorter one covers the last tokens, as a
                response's mask does.
            media: a processor's output, a `chat_prompt` or a `video_prompt`, of which only the pixels, the grids,
                `second_per_grid_ts` and `mm_token_type_ids` are read. The types may end with the prompt. The pixels may
                be a list with each clip's own. For a generic model, all that the processor said of the media is read.
                None for a sequence of text.
            attention_mask: [tokens], 0 at the padding on either side.
            positions: [tokens], or [3 or 4, tokens] for M-RoPE, in place of those that the ids and grids give.
            group: the trainer's id of the sequence's group. A copy of the group's pixels is then compared with them
                and not digested. A sequence whose prompt differs all the same is read as any other.
        """
        number, tokens, inputs = next(self._numbers), read_one_sequence(ids, "ids"), self._held(media or {})
        name, marks = f"row {number}", read_one_sequence(loss_mask, "loss_mask")
        covered = min(len(marks), len(tokens))
        scored = len(tokens) - covered + read_loss_mask(marks, number, name, covered)
        if not self.architecture.is_generic and inputs.get("mm_token_type_ids") is None:
            vocabulary = self.architecture.vocabulary
            types = (tokens == vocabulary.image) + 2 * (tokens == vocabulary.video)
            types[scored] = 0  # a placeholder's id that the policy sampled is text
            inputs["mm_token_type_ids"] = types
        position_ids = None if positions is None else read_integers(positions, "positions")[..., None, :]
        return self._reader.sequence(name, tokens, scored, inputs, attention_mask, position_ids, group)

    def prompt(self, inputs: Mapping[str, object]) -> Prompt:
        """Read and check a processor's output for one prompt, where a trainer keeps it apart from its completions."""
        return self._reader.prompt(self._held(inputs), f"prompt {next(self._numbers)}")

    def sample(self, prompt: Prompt, completion: ArrayLike) -> Sample:
        """Continue a `prompt` with a completion's ids, without padding. All of them are scored."""
        return Sample.of_completion(prompt, read_one_sequence(completion, "completion"))

    def group_key(self, sample: Sample, prompt_length: int | None = None) -> bytes:
        """Digest a prompt's ids and pixels, equally in any process, for `assign_groups` where a trainer has no ids.

        By default the prompt ends at the first scored token.
        """
        ids = sample.ids[: min([*sample.scored[:1], sample.length]) if prompt_length is None else prompt_length]
        digest, vocabulary = xxhash.xxh3_128(ids.tobytes()), self.architecture.vocabulary
        if (geometry := self.architecture.geometry) is None:  # a generic model's media are one clip
            digest.update(b"".join(clip.fingerprint for clip in sample.images))
            return digest.digest()
        for token, clips in ((vocabulary.image, sample.images), (vocabulary.video, sample.videos)):
            patches = np.count_nonzero(ids == token) * geometry.merge**2
            for clip in clips:
                if patches > 0:  # or it belongs to a later turn
                    digest.update(clip.fingerprint)
                patches -= clip.grid[0] * clip.pair_patches
        return digest.digest()

    def _held(self, inputs: Mapping[str, object]) -> dict[str, object]:
        return {**inputs, **{name: self._held_pixels(inputs.get(name)) for name in _PIXELS}}

    def _held_pixels(self, pixels: object) -> object:
        if isinstance(pixels, list | tuple):
            return [self._held_pixels(part) for part in pixels] or None
        if isinstance(pixels, Tensor) and pixels.is_floating_point():
            return kept_pixels(pixels, self._dtype or pixels.dtype)
        return pixels

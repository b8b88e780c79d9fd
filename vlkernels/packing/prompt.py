"""A prompt, which a group's samples share, and the table of its tokens, which is worked out once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture, PairSeconds
from vlkernels.packing.clips import Clip, ClipSet
from vlkernels.packing.media_prompts import describe_generic
from vlkernels.packing.placeholders import Sequences
from vlkernels.packing.tokens import FEATURE, POSITION, TEXT, describe_tokens


class TokenTable:
    """Tokens, [tokens, 5] as in `tokens.py`, with the clips that their features come from. `clips` may have others."""

    def __init__(self, tokens: Ints, clips: ClipSet) -> None:
        self.tokens, self._places = tokens, np.flatnonzero(tokens[:, FEATURE] != TEXT)
        features = tokens[self._places, FEATURE]
        self._starts = np.array(list(clips.first_features.values()), dtype=np.int64)
        self._owners = np.searchsorted(self._starts, features, side="right") - 1  # each feature's clip
        is_first = features == self._starts[self._owners]
        self._used = self._owners[is_first].tolist()
        # Each appearance of a clip, in order, with the index of its first placeholder.
        self.clips = [(clips.clips[one], at) for one, at in zip(self._used, self._places[is_first], strict=True)]

    def renumbered(self, clips: ClipSet) -> Ints:
        """Add the clips to a pack's, and return the tokens with that pack's numbers for their features."""
        shifts = np.zeros_like(self._starts)
        for index, (clip, _) in zip(self._used, self.clips, strict=True):
            shifts[index] = clips.add(clip) - self._starts[index]
        if not shifts.any():
            return self.tokens
        tokens = self.tokens.copy()
        tokens[self._places, FEATURE] += shifts[self._owners]
        return tokens


@dataclass(eq=False)
class Prompt:
    """The start of a sequence, without padding, which holds all of its images and videos.

    If a later turn brings media, the prompt goes on to the first scored token after those.
    """

    ids: Ints
    types: Ints | None = None  # the processor's mm_token_type_ids: 1 on image placeholders, 2 on video ones
    images: Sequence[Clip] = ()  # for a generic model, the one `MediaPrompt` with all its media
    videos: Sequence[Clip] = ()
    positions: Ints | None = None  # [tokens, 3], in place of those that the ids and grids give
    masked_clips: Sequence[Clip] = ()  # those under a zero attention mask, which are encoded but not seen
    shortest_span: int = 1  # of placeholders that is refused if it has no pixels and is not scored
    seconds: Sequence[PairSeconds] = ()  # of each video, if the model has a time axis
    table: TokenTable | None = None  # from the batch that the prompt was read in, or from the first `describe`

    def describe(self, name: str, architecture: Architecture) -> TokenTable:
        """Match the placeholders to the clips, unless that has been done. `name` is what an error calls the prompt."""
        if self.table is None:
            clips, vocabulary = ClipSet(architecture.geometry), architecture.vocabulary
            if architecture.is_generic:
                tokens = describe_generic(name, self.ids, self.images, self.positions, vocabulary, clips)
            else:
                starts = np.arange(len(self.ids)) == 0
                sequences = Sequences(name, self.ids, starts, self.types, self.images, self.videos, self.seconds)
                tokens = describe_tokens(sequences, architecture, clips)
                if self.positions is not None:
                    tokens[:, POSITION] = self.positions
            self.table = TokenTable(tokens, clips)
        return self.table

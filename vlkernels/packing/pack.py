"""A pack: a batch without padding, with each shared prefix once and each distinct clip once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vlkernels.layout.mask import Mask, spans_of
from vlkernels.layout.spans import Ints
from vlkernels.packing.clips import ClipSet
from vlkernels.packing.tokens import text_tokens

NO_ROW = -1  # in place of an index into the pack, as at padding


@dataclass(frozen=True)
class Pack:
    """A tree of segments, stored depth first. A token sees its segment's earlier tokens and all of its ancestors."""

    tokens: Ints  # [tokens, 5], as in `tokens.py`
    mask: Mask
    clips: ClipSet
    uses: Ints  # [tokens] how many of the samples' tokens each one stands for

    @cached_property
    def segments(self) -> Ints:
        """The start and the stop of each segment, [segments, 2]."""
        return spans_of(self.mask)[:, :2]

    @cached_property
    def parents(self) -> Ints:
        """The segment that each one continues, or NO_ROW for a root. A recurrent layer starts from its state."""
        spans = spans_of(self.mask).tolist()
        parents, ancestors = [], list[int]()
        for segment, (start, *_) in enumerate(spans):
            while ancestors and spans[ancestors[-1]][3] <= start:
                ancestors.pop()
            parents.append(ancestors[-1] if ancestors else NO_ROW)
            ancestors.append(segment)
        return np.array(parents, dtype=np.int64)


def padded(pack: Pack, multiple: int) -> Pack:
    """End the pack with a spare sequence that brings its length to a multiple."""
    spare, spans = -pack.mask.tokens % multiple, spans_of(pack.mask)
    if not spare:
        return pack
    lengths, reaches = (spans[:, 1] - spans[:, 0]).tolist(), spans[:, 3].tolist()
    mask = Mask([*lengths, spare], [*reaches, pack.mask.tokens + spare], causal=True)
    zeros = np.zeros(spare, dtype=np.int64)
    return Pack(np.concatenate([pack.tokens, text_tokens(zeros, 0)]), mask, pack.clips, np.append(pack.uses, zeros))

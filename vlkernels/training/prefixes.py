"""What some samples have in common, and so how long a pack of them would be, without building it."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from vlkernels.layout.prefix_tree import _WORTH_SHARING
from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import ClipSet
from vlkernels.packing.sample import Sample, sample_tokens
from vlkernels.packing.tokens import FEATURE, ID, TEXT


class Prefixes:
    """In sorted order, two samples have in common the least of what the neighbours between them have.

    Unless `groups` are given, neighbours are of one group if they have all of a prompt in common, or half of the
    shorter one's tokens, as do two questions about one video.
    """

    def __init__(self, samples: Sequence[Sample], architecture: Architecture, groups: Sequence[int] | None) -> None:
        clips = ClipSet(architecture.geometry)
        texts = [_text(sample_tokens(one, f"row {row}", architecture, clips)) for row, one in enumerate(samples)]
        order = sorted(range(len(samples)), key=texts.__getitem__)
        self.lengths = np.array([len(sample.ids) for sample in samples], dtype=np.int64)
        self.places = np.argsort(np.array(order, dtype=np.int64))  # [samples] in the sorted order
        common = np.array([_common(texts[a], texts[b]) for a, b in pairwise(order)], dtype=np.int64)
        prompts = np.array([min([*sample.scored[:1], (len(sample.ids) + 1) // 2]) for sample in samples])[order]
        starts = common < np.minimum(prompts[1:], prompts[:-1])
        self.groups = np.cumsum(np.append(0, starts))[self.places] if groups is None else np.array(groups, np.int64)
        self._saved = np.append(np.maximum(common - (_WORTH_SHARING - 1), 0), 0)  # a short run may be left unshared

    def pack_rows(self, rows: Iterable[int]) -> int:
        """At most this many, before padding."""
        members = np.fromiter(rows, np.int64)
        places = np.sort(self.places[members])
        return int(self.lengths[members].sum() - np.minimum.reduceat(self._saved, places)[:-1].sum())


def _text(tokens: Ints) -> bytes:
    """Four bytes a token. A placeholder goes by its feature, so that two videos of one size differ."""
    return np.where(tokens[:, FEATURE] == TEXT, tokens[:, ID], ~tokens[:, FEATURE]).astype(np.int32).tobytes()


def _common(first: bytes, second: bytes) -> int:
    a, b = (np.frombuffer(text, np.int32, min(len(first), len(second)) // 4) for text in (first, second))
    return int(np.append(a != b, True).argmax())

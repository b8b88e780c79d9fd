"""What some samples have in common, and so how long a pack of any of them would be, read off their prefix tree."""

from collections.abc import Iterable, Sequence

import numpy as np

from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import ClipSet
from vlkernels.packing.prefix_tree import WORTH_SHARING, share_prefixes
from vlkernels.packing.sample import Sample, token_sequences


class Prefixes:
    """In the tree's order, two samples have in common the least of what the neighbours between them have.

    Unless `groups` are given, neighbours are of one group if they have all of a prompt in common, or half of the
    shorter one's tokens, as do two questions about one video.
    """

    def __init__(self, samples: Sequence[Sample], architecture: Architecture, groups: Sequence[int] | None) -> None:
        tree = share_prefixes(token_sequences(samples, architecture, ClipSet(architecture.geometry), "row"))
        order, common = np.array(tree.order, dtype=np.int64), np.array(tree.common[1:], dtype=np.int64)
        self.lengths = np.array([sample.length for sample in samples], dtype=np.int64)
        self.places = np.argsort(order)  # [samples] in the tree's order
        enough = np.array([min([*sample.scored[:1], (sample.length + 1) // 2]) for sample in samples])[order]
        starts_group = common < np.minimum(enough[1:], enough[:-1])
        found = np.cumsum(np.append(0, starts_group))[self.places]
        self.groups = found if groups is None else np.array(groups, dtype=np.int64)
        are_equal = common == np.maximum(self.lengths[order][1:], self.lengths[order][:-1])
        saved = np.maximum(common - (WORTH_SHARING - 1), 0)  # a short run may be left unshared
        self._saved = np.append(saved, 0)
        self._kinds = np.cumsum(np.append(0, ~are_equal))[self.places]  # equal for equal samples, which are one

    def common_tokens(self, rows: Sequence[int]) -> int:
        """Count the tokens at the start of all these samples that a pack is sure to hold once."""
        places = self.places[rows]
        return int(self._saved[places.min() : places.max()].min()) if len(rows) > 1 else 0

    def pack_tokens(self, rows: Iterable[int]) -> int:
        """Return a bound on the tokens of a pack of these samples, before padding."""
        members = np.fromiter(rows, np.int64)
        members = members[np.unique(self._kinds[members], return_index=True)[1]]
        places = np.sort(self.places[members])
        return int(self.lengths[members].sum() - np.minimum.reduceat(self._saved, places)[:-1].sum())

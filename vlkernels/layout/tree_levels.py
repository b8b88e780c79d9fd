"""A pack's tree taken level by level: the order in which a recurrent layer runs it."""

from dataclasses import dataclass

import numpy as np

from vlkernels.layout.spans import Ints, enumerate_runs, offsets_of


@dataclass(frozen=True)
class TreeLevels:
    """The roots, then their children, and so on. Segments and tokens are numbered in that order, and -1 is none."""

    rows: Ints  # [tokens] the index of each in the pack
    lengths: list[list[int]]  # of each level's segments
    parents: list[Ints]  # for each level but the first, each segment's parent as a place in the level before
    before: Ints  # [segments, reach] the tokens that lead up to each, through as many ancestors as it takes
    last: Ints  # [segments, reach] the same up to its end


def levels_of(segments: Ints, parents: Ints, reach: int) -> TreeLevels:
    """Order a tree by depth. `segments` is [segments, 2] starts and stops, and a parent comes before its children."""
    depths = np.zeros(len(parents), dtype=np.int64)
    for segment, parent in enumerate(parents.tolist()):
        depths[segment] = depths[parent] + 1 if parent >= 0 else 0
    order = np.argsort(depths, kind="stable")
    starts, lengths = segments[order, 0], (segments[:, 1] - segments[:, 0])[order]
    parents = np.where(parents < 0, -1, np.argsort(order)[parents])[order]
    run, place = enumerate_runs(lengths)
    bounds, firsts = offsets_of(lengths), offsets_of(np.bincount(depths))

    previous = np.arange(-1, len(run))  # of each token; the spare entry is that of token -1
    previous[bounds[:-1]], previous[-1] = bounds[parents + 1] - 1, -1
    chain = [bounds[1:] - 1]
    while len(chain) < reach:
        chain.insert(0, previous[chain[0]])
    last = np.stack(chain, axis=1)[:, :reach]
    return TreeLevels(
        starts[run] + place,
        [level.tolist() for level in np.split(lengths, firsts[1:-1])],
        [level - first for level, first in zip(np.split(parents, firsts[1:-1])[1:], firsts, strict=False)],
        np.where(parents[:, None] < 0, -1, last[parents]),
        last,
    )

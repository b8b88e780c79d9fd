"""Tile schedules for the Triton attention kernels.

Tiles start at segment boundaries and never cross one. A kernel therefore never loads a row of another sequence: a
NaN there cannot leak through a zero weight, and a completion's result does not depend on its siblings' lengths.
"""

from dataclasses import dataclass

import numpy as np

from vlkernels.layout.spans import Ints, enumerate_runs, keys_per_query, offsets_of


@dataclass(frozen=True)
class QuerySchedule:
    """What each query tile reads, longest first. For a prompt of 5, completions of 2 and 3, and tiles of 4:

    tiles   (7, 10, 3, 5) (5, 7, 1, 3) (4, 5, 0, 1) (0, 4, 0, 1)
    ranges  (0, 5, 0) | (0, 5, 0) (5, 7, 0) | (0, 5, 0) (7, 10, 0)
    """

    tiles: Ints  # [tiles, 4]: q_start, q_stop, first range, one past the last range
    ranges: Ints  # [ranges, 3]: k_start, k_stop, lead; query q sees the keys k <= q + lead


def query_schedule(spans: Ints, queries: int, tile_rows: int) -> QuerySchedule:
    seen = spans[spans[:, 3] > spans[:, 2]]
    k_start, k_stop, q_start, q_stop, causal = seen.T
    cuts = np.unique(np.concatenate([[0, queries], q_start, q_stop]))  # between two cuts, queries see the same spans
    first_segment = np.searchsorted(cuts, q_start)
    span, step = enumerate_runs(np.searchsorted(cuts, q_stop) - first_segment)
    segment = first_segment[span] + step
    lead = np.where(causal, k_start - q_start, k_stop)
    ranges = np.stack([k_start, k_stop, lead], axis=1)[span[np.argsort(segment, kind="stable")]]
    range_offsets = offsets_of(np.bincount(segment, minlength=len(cuts) - 1))

    segment, start, stop = _cut_into_tiles(cuts[:-1], cuts[1:], tile_rows)
    tiles = np.stack([start, stop, range_offsets[segment], range_offsets[segment + 1]], axis=1)
    return QuerySchedule(_longest_first(tiles, keys_per_query(spans, queries)[stop - 1]), ranges)


def key_schedule(spans: Ints, tile_rows: int) -> Ints:
    """[tiles, 5]: the spans cut into key tiles, longest first. Each tile is a span, with one range of queries."""
    span, start, stop = _cut_into_tiles(spans[:, 0], spans[:, 1], tile_rows)
    k_start, _, q_start, q_stop, causal = spans[span].T
    q_start = q_start + causal * (start - k_start)
    return _longest_first(np.stack([start, stop, q_start, q_stop, causal], axis=1), q_stop - q_start)


def _cut_into_tiles(starts: Ints, stops: Ints, tile_rows: int) -> tuple[Ints, Ints, Ints]:
    segment, step = enumerate_runs(-((starts - stops) // tile_rows))
    start = starts[segment] + step * tile_rows
    return segment, start, np.minimum(start + tile_rows, stops[segment])


def _longest_first(tiles: Ints, work: Ints) -> Ints:
    return tiles[np.argsort(-work, kind="stable")]

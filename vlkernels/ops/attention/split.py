"""A span table as a few large slices for a library kernel, and a smaller table of the ragged rest for our own.

A prompt of 42,610 tokens with 16 completions of 124, for a library that plans each shape:

    keys          0           38,400   42,240   42,610   44,594
    queries    0  | triangle           |
          42,240  | rest      | rest   | rest   |
          42,546  | rectangle | rest   | rest   | rest   |
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlkernels.layout.spans import Ints, keys_per_query, pairs_per_span, spans_from_bytes, visible_pairs
from vlkernels.ops.attention.slices import Slice, marking_first_writers, slices_of

_MOST_SPANS = 32  # a span with less than this part of the pairs is not worth a call of its own
_MOST_COMPLETIONS = 4  # the same for a completion, so that a ragged group costs no call for each
_KEY_TILE = 128  # of cuDNN's backward on sm_90


class _Grid(NamedTuple):
    """The multiples of `step` from `start` on, and below that the lengths of at most `bits` significant bits."""

    bits: int
    start: int
    step: int


# With even steps, no shape is much rarer than another, so a run has soon met them all. They start below 8,000 tokens.
_TRIANGLES = _Grid(4, 7680, 1280)
# A rectangle has a grid for its queries and one for its keys. The two lengths vary apart, so the grids must be coarse
# for shapes to repeat. A ring's are finer, since nearly all its work is in rectangles.
_RECTANGLES = _Grid(1, 8192, 8192), _Grid(2, 7680, 7680)
_RING_RECTANGLES = _Grid(4, 65_536, 8192), _Grid(3, 32_768, 8192)


@dataclass(frozen=True)
class Prices:
    """What a slice saves and costs on the library, against leaving it in the rest, in seconds."""

    pair: float  # saved for each visible pair
    row: float = 0.0  # spent on merging each query's result
    call: float = 0.0  # spent on each call
    rounded: bool = False  # cut lengths down to a few values, as each new shape costs a plan
    shortest: int = 128  # the fewest queries or keys of a slice, and the finest step of rounded lengths
    avoids_half_tiles: bool = False  # the library is wrong where the keys end halfway through a tile

    def saving(self, piece: Slice, merged: bool = True) -> float:
        if min(piece.q_length, piece.k_length) < self.shortest or self._is_unsafe(piece.k_length):
            return 0.0
        return piece.pairs * self.pair - merged * piece.count * piece.q_length * self.row - self.call

    def rows_within(self, length: int, grid: _Grid) -> int:
        """The most of so many queries that the library should take."""
        step = grid.step if length >= grid.start else max(self.shortest, 1 << max(0, length.bit_length() - grid.bits))
        return length - length % step if self.rounded else length

    def keys_within(self, length: int, grid: _Grid) -> int:
        """The most of so many keys that the library should take."""
        keys = self.rows_within(length, grid)
        return keys - _KEY_TILE // 2 if self._is_unsafe(keys) else keys

    def _is_unsafe(self, keys: int) -> bool:
        return self.avoids_half_tiles and keys % _KEY_TILE == _KEY_TILE // 2


@dataclass(frozen=True)
class Split:
    slices: list[Slice]
    rest: bytes = b""  # a span table without the keys that no query is left to see
    saving: float = 0.0

    @property
    def overlaps(self) -> bool:
        """Whether two slices have a query in common."""
        return not all(piece.first_for_queries for piece in self.slices)


@lru_cache(maxsize=256)
def only_slices(table: bytes, queries: int) -> Split:
    return Split(slices_of(spans_from_bytes(table), queries))


@lru_cache(maxsize=256)
def split_spans(table: bytes, queries: int, prices: Prices, accumulating: bool) -> Split:
    """Every visible pair is in one slice or in the rest."""
    spans = spans_from_bytes(table)
    # What stock attention runs as one call stays one call, with nothing to merge. A ring step's length never repeats.
    if not accumulating and _is_one_batch(spans):
        (whole,) = only_slices(table, queries).slices
        if _shape_repeats(whole, prices) and (saving := prices.saving(whole, merged=False)) > 0:
            return Split([whole], b"", saving)

    slices, rest = [], spans.tolist()
    for index in np.flatnonzero(_is_bulk(spans, queries, prices.shortest))[::-1]:
        taken, rest[index : index + 1] = _cut(rest[index], prices, _RING_RECTANGLES if accumulating else _RECTANGLES)
        slices += taken
    left = np.array(rest, dtype=np.int64).reshape(-1, spans.shape[1])
    slices = marking_first_writers(sorted(slices, key=lambda piece: not piece.causal), queries)
    return Split(slices, left[pairs_per_span(left) > 0].tobytes(), sum(map(prices.saving, slices)))


def _is_one_batch(spans: Ints) -> bool:
    """Sequences of one length and kind that see only themselves."""
    lengths = spans[:, 1] - spans[:, 0]
    alike = len(np.unique(lengths)) == len(np.unique(spans[:, 4])) == 1
    return alike and len(spans) <= Slice.MAX_BATCH and np.array_equal(spans[:, :2], spans[:, 2:4])


def _shape_repeats(whole: Slice, prices: Prices) -> bool:
    """Whether it is worth a plan. A video's frames have one size in every chunk, but each prompt has its own length."""
    are_frames = not whole.causal and whole.count > 1
    return are_frames or prices.rows_within(whole.q_length, _TRIANGLES) == whole.q_length


def _is_bulk(spans: Ints, queries: int, shortest: int) -> NDArray[np.bool_]:
    k_start, k_stop, q_start, q_stop, causal = spans.T
    is_leaf = (causal == 1) & (q_stop - q_start == k_stop - k_start)
    prompts = np.append(keys_per_query(spans, queries), 0)[q_start]  # a span without queries may start at the end
    is_completion = is_leaf & (prompts > shortest)  # videos that share only the chat template's start are not
    return pairs_per_span(spans) * np.where(is_completion, _MOST_COMPLETIONS, _MOST_SPANS) >= visible_pairs(spans)


def _cut(span: list[int], prices: Prices, grids: tuple[_Grid, _Grid]) -> tuple[list[Slice], list[list[int]]]:
    """One span as its slices and the three spans that are left.

    Those hold the rectangle's keys, the triangle's other keys, and the keys after both.
    """
    k_start, k_stop, q_start, q_stop, causal = span
    keys = prices.keys_within(k_stop - k_start, _TRIANGLES) if causal else k_stop - k_start
    below = q_start + causal * keys  # from here on, queries see all of those keys
    is_square = causal and q_stop - q_start == k_stop - k_start  # what rounding leaves of it is not worth more plans
    rows = 0 if is_square else prices.rows_within(q_stop - below, grids[0])
    # The rectangle takes the last queries. They are the ragged completions, which would fill our tiles badly.
    triangle = Slice(q_start, causal * keys, k_start, keys, causal=True)
    rectangle = Slice(q_stop - rows, rows, k_start, prices.keys_within(keys, grids[1]), causal=False)
    taken = [piece for piece in (triangle, rectangle) if prices.saving(piece) > 0]
    if not taken:
        return [], [span]
    first, diagonal = (below, 0) if triangle in taken else (q_start, causal)
    last, narrow = (q_stop - rows, rectangle.k_length) if rectangle in taken else (q_stop, keys)
    return taken, [
        [k_start, k_start + narrow, first, last, diagonal],
        [k_start + narrow, k_start + keys, first + diagonal * narrow, q_stop, diagonal],
        [k_start + keys, k_stop, below, q_stop, causal],
    ]

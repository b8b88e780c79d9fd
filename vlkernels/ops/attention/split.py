"""A span table as a few large slices for a library kernel, and a smaller table of the ragged rest for our own.

A prompt of 42,610 tokens with 16 completions of 124, for a library that plans each shape:

    keys          0              41,984   42,610   44,594
    queries    0  | triangle     |
          41,984  | rest         | rest   |
          42,546  | rectangle    | rest   | rest   |
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from vlkernels.layout.spans import Ints, keys_per_query, pairs_per_span, spans_from_bytes, visible_pairs
from vlkernels.ops.attention.slices import Slice, marking_first_writers, slices_of

_MOST_SPANS = 32  # a span with less than this part of the pairs is not worth a call of its own
_MOST_COMPLETIONS = 4  # the same for a completion, so that a ragged group costs no call for each
_LENGTH_BITS = 6  # a rounded length keeps this many leading bits: 32 lengths in each doubling


@dataclass(frozen=True)
class Prices:
    """What a slice saves and costs on the library, against leaving it in the rest, in seconds."""

    pair: float  # saved for each visible pair
    row: float = 0.0  # spent on merging each query's result
    call: float = 0.0  # spent on each call
    rounded: bool = False  # cut lengths down to a few values, as each new shape costs a plan
    shortest: int = 128  # the fewest queries or keys of a slice, and the finest step of rounded lengths

    def saving(self, piece: Slice, merged: bool = True) -> float:
        if min(piece.q_length, piece.k_length) < self.shortest:
            return 0.0
        return piece.pairs * self.pair - merged * piece.count * piece.q_length * self.row - self.call

    def step(self, length: int) -> int:
        return max(self.shortest, 1 << max(0, length.bit_length() - _LENGTH_BITS)) if self.rounded else 1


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
        if (saving := prices.saving(whole, merged=False)) > 0:
            return Split([whole], b"", saving)

    slices, rest = [], spans.tolist()
    for index in np.flatnonzero(_is_bulk(spans, queries, prices.shortest))[::-1]:
        taken, rest[index : index + 1] = _cut(rest[index], prices)
        slices += taken
    left = np.array(rest, dtype=np.int64).reshape(-1, spans.shape[1])
    slices = marking_first_writers(sorted(slices, key=lambda piece: not piece.causal), queries)
    return Split(slices, left[pairs_per_span(left) > 0].tobytes(), sum(map(prices.saving, slices)))


def _is_one_batch(spans: Ints) -> bool:
    """Sequences of one length and kind that see only themselves."""
    lengths = spans[:, 1] - spans[:, 0]
    alike = len(np.unique(lengths)) == len(np.unique(spans[:, 4])) == 1
    return alike and len(spans) <= Slice.MAX_BATCH and np.array_equal(spans[:, :2], spans[:, 2:4])


def _is_bulk(spans: Ints, queries: int, shortest: int) -> NDArray[np.bool_]:
    k_start, k_stop, q_start, q_stop, causal = spans.T
    is_leaf = (causal == 1) & (q_stop - q_start == k_stop - k_start)
    prompts = np.append(keys_per_query(spans, queries), 0)[q_start]  # a span without queries may start at the end
    is_completion = is_leaf & (prompts > shortest)  # videos that share only the chat template's start are not
    return pairs_per_span(spans) * np.where(is_completion, _MOST_COMPLETIONS, _MOST_SPANS) >= visible_pairs(spans)


def _cut(span: list[int], prices: Prices) -> tuple[list[Slice], list[list[int]]]:
    """One span as its slices and the two spans that are left: of the slices' keys, and of the keys after those."""
    k_start, k_stop, q_start, q_stop, causal = span
    keys = (k_stop - k_start) - (k_stop - k_start) % prices.step(k_stop - k_start)
    below = q_start + causal * keys  # from here on, queries see all of those keys
    rows = (q_stop - below) - (q_stop - below) % prices.step(q_stop - q_start)
    # The rectangle takes the last queries. They are the ragged completions, which would fill our tiles badly.
    triangle = Slice(q_start, causal * keys, k_start, keys, causal=True)
    rectangle = Slice(q_stop - rows, rows, k_start, keys, causal=False)
    taken = [piece for piece in (triangle, rectangle) if prices.saving(piece) > 0]
    if not taken:
        return [], [span]
    first, diagonal = (below, 0) if triangle in taken else (q_start, causal)
    last = q_stop - rows * (rectangle in taken)
    return taken, [[k_start, k_start + keys, first, last, diagonal], [k_start + keys, k_stop, below, q_stop, causal]]

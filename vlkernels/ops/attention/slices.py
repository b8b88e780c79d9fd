"""Spans as dense rectangles and square causal triangles, the shapes that library kernels run.

Triangles are always square, so it does not matter which corner a library aligns its causal mask to. No slice is
empty and no row of one is without keys, so it does not matter what a library returns for those either.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from vlkernels.layout.spans import Ints


@dataclass(frozen=True)
class Slice:
    """`count` blocks of one shape, end to end in both queries and keys, so that they make one batched call."""

    MAX_BATCH: ClassVar[int] = 65_535  # CUDA kernels put the batch on a grid axis of this size

    q_start: int
    q_length: int
    k_start: int
    k_length: int
    causal: bool
    count: int = 1
    first_for_queries: bool = False  # no earlier slice has these queries, so the result needs no merge

    @property
    def queries(self) -> slice:
        return slice(self.q_start, self.q_start + self.count * self.q_length)

    @property
    def keys(self) -> slice:
        return slice(self.k_start, self.k_start + self.count * self.k_length)

    @property
    def pairs(self) -> int:
        return self.count * (self.q_length * self.k_length - self.causal * self.k_length * (self.k_length - 1) // 2)


def slices_of(spans: Ints, queries: int) -> list[Slice]:
    triangles, rectangles = [], []
    for k_start, k_stop, q_start, q_stop, causal in spans.tolist():
        keys = k_stop - k_start
        if causal:
            triangles.append(Slice(q_start, keys, k_start, keys, causal=True))
            q_start += keys
        if q_stop > q_start:
            rectangles.append(Slice(q_start, q_stop - q_start, k_start, keys, causal=False))
    return marking_first_writers(_batched(triangles) + _batched(rectangles), queries)


def marking_first_writers(pieces: list[Slice], queries: int) -> list[Slice]:
    touched = np.zeros(queries, dtype=bool)
    slices = []
    for piece in pieces:
        slices.append(replace(piece, first_for_queries=not touched[piece.queries].any()))
        touched[piece.queries] = True
    return slices


def _batched(pieces: list[Slice]) -> list[Slice]:
    batches: list[Slice] = []
    for piece in pieces:
        last = batches[-1] if batches else None
        if (
            last is not None
            and (last.q_length, last.k_length) == (piece.q_length, piece.k_length)
            and (last.queries.stop, last.keys.stop) == (piece.q_start, piece.k_start)
            and last.count < Slice.MAX_BATCH
        ):
            batches[-1] = replace(last, count=last.count + 1)
        else:
            batches.append(piece)
    return batches

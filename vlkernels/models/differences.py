"""Comparing the placeholders of two tokenisations of one prompt."""

from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def run_lengths(marked: np.ndarray) -> list[int]:
    """Return the length of each unbroken run of True."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False))
    return (edges[1::2] - edges[::2]).tolist()


def first_difference(ours: list[Item], theirs: list[Item]) -> tuple[Item, Item]:
    return next(((a, b) for a, b in zip(ours, theirs, strict=False) if a != b), (ours[0], theirs[0]))

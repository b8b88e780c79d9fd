"""The windows inside which most of the tower's blocks attend. None spans two frame pairs."""

from typing import NamedTuple

import numpy as np

from vlkernels.layout.spans import Ints


class Windows(NamedTuple):
    order: Ints  # [tokens] a frame pair's merged tokens, window by window
    patches: list[int]  # in each window


def pair_windows(rows: int, columns: int, merge: int, window: int) -> Windows:
    """Cut a grid of patches into squares of `window` x `window` tokens. Those at the far edges may be smaller."""
    row, column = np.indices((rows // merge, columns // merge)).reshape(2, -1) // window
    number = row * (column[-1] + 1) + column
    return Windows(np.argsort(number, kind="stable"), (np.bincount(number) * merge**2).tolist())

"""The mask of a pack in which only some rows attend."""

import numpy as np

from vlkernels.layout.spans import Ints


def spans_for_queries(spans: Ints, q_rows: Ints, k_rows: Ints) -> Ints:
    """What `q_rows` see of `k_rows`, among which they are, in their local numberings.

    A run of keys that are queries too is a causal span, and the keys between two such runs are a rectangle.
    """
    span = np.searchsorted(spans[:, 1], k_rows, side="right")
    k_start, _, q_start, q_stop, causal = spans[span].T
    first, stop = np.searchsorted(q_rows, [q_start + causal * (k_rows - k_start), q_stop])
    diagonal = causal * np.isin(k_rows, q_rows)
    first, stop = first * (first < stop), stop * (first < stop)
    starts = np.flatnonzero(np.diff([diagonal, (span + 1) * (stop > 0)], prepend=-1).any(axis=0))
    stops = np.append(starts[1:], len(k_rows))[: len(starts)]
    return np.stack([starts, stops, first[starts], stop[starts], diagonal[starts]], axis=1)

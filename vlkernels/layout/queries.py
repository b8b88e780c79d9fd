"""The mask of a pack in which only some tokens attend."""

import numpy as np

from vlkernels.layout.spans import Ints


def spans_for_queries(spans: Ints, queries: Ints, keys: Ints) -> Ints:
    """Return what the tokens `queries` see of the tokens `keys`, which include them, in their local numberings.

    A run of keys that are queries too is a causal span, and the keys between two such runs are a rectangle.
    """
    span = np.searchsorted(spans[:, 1], keys, side="right")
    k_start, _, q_start, q_stop, causal = spans[span].T
    first, stop = np.searchsorted(queries, [q_start + causal * (keys - k_start), q_stop])
    diagonal = causal * np.isin(keys, queries)
    first, stop = first * (first < stop), stop * (first < stop)
    starts = np.flatnonzero(np.diff([diagonal, (span + 1) * (stop > 0)], prepend=-1).any(axis=0))
    stops = np.append(starts[1:], len(keys))[: len(starts)]
    return np.stack([starts, stops, first[starts], stop[starts], diagonal[starts]], axis=1)

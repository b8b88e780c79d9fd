"""Spans: the one description of visibility that masks, ring steps and all back ends share.

A span table has one row `(k_start, k_stop, q_start, q_stop, causal)` per run of keys, in key order, covering every
key. Key `k` of a span is visible to the queries `q_start + causal * (k - k_start) <= q < q_stop`. A causal span has
at least as many queries as keys. A prompt of 5 tokens with completions of 2 and 3 is

    (0,  5, 0, 10, 1)    the prompt, seen by itself and both completions
    (5,  7, 5,  7, 1)
    (7, 10, 7, 10, 1)
"""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
SPAN_COLUMNS = 5


def spans_from_bytes(data: bytes) -> Ints:
    """Caches are keyed by a table's bytes, so an entry cannot go stale."""
    return np.frombuffer(data, dtype=np.int64).reshape(-1, SPAN_COLUMNS)


def offsets_of(counts: Ints) -> Ints:
    """[2, 3] -> [0, 2, 5]"""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def enumerate_runs(counts: Ints) -> tuple[Ints, Ints]:
    """Return each item's run, and its place in that run: [2, 3] -> [0, 0, 1, 1, 1], [0, 1, 0, 1, 2]."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - offsets_of(counts)[run]


def pairs_per_span(spans: Ints) -> Ints:
    k_start, k_stop, q_start, q_stop, causal = spans.T
    keys = k_stop - k_start
    return keys * (q_stop - q_start) - causal * keys * (keys - 1) // 2


def visible_pairs(spans: Ints) -> int:
    """Count the visible (query, key) pairs."""
    return int(pairs_per_span(spans).sum())


def keys_per_query(spans: Ints, queries: int) -> Ints:
    """Count the keys that each query sees, as [queries]."""
    k_start, k_stop, q_start, q_stop, causal = spans.T
    keys = k_stop - k_start
    slope, jump = np.zeros((2, queries + 1), dtype=np.int64)
    np.add.at(slope, q_start, causal)
    np.add.at(slope, q_start + causal * keys, -causal)
    np.add.at(jump, q_start, (1 - causal) * keys)
    np.add.at(jump, q_stop, -keys)
    return np.cumsum(np.cumsum(slope) + jump)[:queries]

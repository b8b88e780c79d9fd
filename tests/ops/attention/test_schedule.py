"""Tile schedules and library slices cover each visible pair once, and little else."""

import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import vlkernels as vlk
from tests.support.attention import cases
from vlkernels.layout.mask import spans_of
from vlkernels.layout.spans import keys_per_query, visible_pairs
from vlkernels.ops.attention.schedule import key_schedule, query_schedule
from vlkernels.ops.attention.slices import slices_of


@given(case=cases(longest=40), tile_rows=st.sampled_from([1, 4, 16]))
def test_every_description_counts_each_visible_pair_once(case, tile_rows):
    visible, spans, tokens = case.visible.numpy(), spans_of(case.mask), len(case.mask)
    by_query, by_key, by_slice = np.zeros((3, tokens, tokens), dtype=int)

    schedule = query_schedule(spans, tokens, tile_rows)
    for q_start, q_stop, first, last in schedule.tiles:
        assert 0 < q_stop - q_start <= tile_rows
        for k_start, k_stop, lead in schedule.ranges[first:last]:
            assert k_start <= q_start + lead, "a row without keys in its first tile would be NaN"
            for q in range(q_start, q_stop):
                by_query[q, k_start : min(k_stop, q + lead + 1)] += 1
    for k_start, k_stop, q_start, q_stop, causal in key_schedule(spans, tile_rows):
        for k in range(k_start, k_stop):
            by_key[q_start + causal * (k - k_start) : q_stop, k] += 1
    for piece in slices_of(spans, tokens):
        assert piece.first_for_queries == (not by_slice[piece.queries].any())
        block = (np.tri if piece.causal else lambda *shape: np.ones(shape))(piece.q_length, piece.k_length)
        by_slice[piece.queries, piece.keys] += np.kron(np.eye(piece.count), block).astype(int)

    for counted in (by_query, by_key, by_slice):
        assert np.array_equal(counted, visible)
    assert visible_pairs(spans) == visible.sum()
    assert np.array_equal(keys_per_query(spans, tokens), visible.sum(axis=1))


def test_equal_frame_pairs_make_one_library_call():
    assert [piece.count for piece in slices_of(spans_of(vlk.Mask.bidirectional([1856] * 90)), 1856 * 90)] == [90]


def test_nothing_grows_with_the_square_of_the_length():
    tracemalloc.start()
    spans = spans_of(vlk.Mask.shared_prefix([(498_016, [124] * 16)]))
    tiles = query_schedule(spans, 500_000, 128).tiles
    key_schedule(spans, 128)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 500_000
    assert tiles[0, 0] >= 498_016, "the completions read the most keys, so they start first"

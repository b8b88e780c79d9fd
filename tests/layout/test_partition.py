"""Partitions of tokens and of frame pairs: complete, even, and true to the mask."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vlkernels as vlk
from instruments.balance import PACKS, work_by_step
from tests.support.attention import cases
from vlkernels.distributed.all_to_all import best_ulysses_size
from vlkernels.layout.mask import spans_of
from vlkernels.layout.partition import spans_between, spans_within
from vlkernels.packing.placement import place_pairs


@given(case=cases(longest=60), world_size=st.integers(1, 9))
def test_shards_tile_the_mask(case, world_size):
    partition, spans = vlk.partition(case.mask, world_size), spans_of(case.mask)
    shards = [partition.indices(rank) for rank in range(world_size)]
    assert all(shard.dtype == torch.int64 and (shard.diff() > 0).all() for shard in shards)
    assert torch.cat(shards).sort().values.tolist() == list(range(len(case.mask)))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
    visible = case.visible.numpy()
    for rank, queries in enumerate(shard.numpy() for shard in shards):
        for other, keys in enumerate(shard.numpy() for shard in shards):
            table = spans_within(spans, queries) if rank == other else spans_between(spans, queries, keys)
            block = np.zeros((len(queries), len(keys)), dtype=bool)
            assert (table[:, 1] - table[:, 0]).sum() == len(keys)
            for k_start, k_stop, q_start, q_stop, causal in table:
                for key in range(k_start, k_stop):
                    block[q_start + causal * (key - k_start) : q_stop, key] = True
            assert np.array_equal(block, visible[np.ix_(queries, keys)])


@pytest.mark.parametrize("pack", PACKS)
@pytest.mark.parametrize("world_size", [2, 3, 8, 32])
def test_attention_work_is_even(pack, world_size):
    work = work_by_step(PACKS[pack], world_size)
    mean = work.sum() / world_size
    assert work.sum(axis=0).max() <= 1.02 * mean
    assert work.max(axis=1).sum() <= 1.05 * mean


def test_lengths_that_divide_give_megatrons_layout():
    pieces = [torch.arange(start, start + length).chunk(8) for start, length in ((0, 4096), (4096, 8192))]
    partition = vlk.partition(vlk.Mask.causal([4096, 8192]), 4)
    for rank in range(4):
        assert torch.equal(partition.indices(rank), torch.cat([p[i] for p in pieces for i in (rank, 7 - rank)]))


def test_short_completions_are_not_cut_into_slivers():
    partition = vlk.partition(PACKS["reference group"], 8)
    assert max(int((partition.indices(rank).diff() > 1).sum()) + 1 for rank in range(8)) <= 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda mask: vlk.partition(mask, 0), ValueError, "at least 1"),
        (lambda mask: vlk.partition(mask, 10**9), ValueError, "limit"),
        (lambda mask: vlk.partition([5], 2), TypeError, "Mask"),
        (lambda mask: vlk.partition(mask, 2).indices(2), ValueError, "rank 2 is not in"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(vlk.Mask.causal([5]))


def test_pairs_are_dealt_by_cost_and_stay_home_where_they_can():
    homes = np.repeat(np.arange(4), [6, 2, 2, 2])
    encoders = place_pairs(np.full(12, 100), 64, 4, homes)
    assert np.bincount(encoders).tolist() == [3] * 4
    assert (encoders == homes).sum() == 9
    assert place_pairs(np.array([100, 100, 100, 400]), 64, 2, np.zeros(4, dtype=int)).tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("nodes", "heads", "kv_heads", "size"),
    [
        ([0] * 8, 32, 8, 8),
        ([0] * 2, 32, 8, 1),
        ([0] * 8 + [1] * 8, 32, 8, 8),
        ([0] * 4 + [1] * 4, 32, 8, 4),
        ([0, 1] * 4, 32, 8, 1),
        ([0] * 3, 32, 8, 1),
    ],
)
def test_default_strategy(nodes, heads, kv_heads, size):
    assert best_ulysses_size(nodes, heads, kv_heads) == size

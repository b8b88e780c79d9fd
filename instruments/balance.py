"""Packs of several kinds, and each rank's attention work at each step of the ring."""

import numpy as np

import vlkernels as vlk
from vlkernels.layout.mask import spans_of
from vlkernels.layout.partition import spans_between, spans_within
from vlkernels.layout.spans import Ints, visible_pairs

_random = np.random.default_rng(0)
PACKS = {
    "reference group": vlk.Mask.shared_prefix([(42_610, [124] * 16)]),
    "four ragged groups": vlk.Mask.shared_prefix(
        [(prompt, _random.integers(1, 900, 16)) for prompt in (21_001, 7_608, 333, 12_345)]
    ),
    "long completions": vlk.Mask.shared_prefix([(301, _random.integers(500, 6000, 16))]),
    "ragged causal": vlk.Mask.causal([30_011, 7, 9_001, 1, 2_222, 513]),
    "200 short sequences": vlk.Mask.causal(_random.integers(1, 450, 200)),
    "2,000 tiny sequences": vlk.Mask.causal(_random.integers(1, 45, 2000)),
    "frame pairs": vlk.Mask.bidirectional([1856] * 90 + [396] * 11),
}


def work_by_step(mask: vlk.Mask, world_size: int) -> Ints:
    """[ring steps, ranks]"""
    partition, spans = vlk.partition(mask, world_size), spans_of(mask)
    shards = [partition.indices(rank).numpy() for rank in range(world_size)]
    own = [visible_pairs(spans_within(spans, shard)) for shard in shards]
    passed = [
        [visible_pairs(spans_between(spans, shard, shards[rank - step])) for rank, shard in enumerate(shards)]
        for step in range(1, world_size)
    ]
    return np.array([own, *passed])

"""Which rank encodes which frame pair, and where each feature goes from there."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vlkernels.layout.spans import Ints, offsets_of
from vlkernels.packing.tokens import TEXT


def place_pairs(patches: Ints, tower_width: int, world_size: int, homes: Ints | None = None) -> Ints:
    """Choose the rank that encodes each pair: evenly in cost and, within that, the pair's home rank if possible.

    A pair's home is the rank that will use its features. Without `homes` all ranks will, and neighbours stay together.
    """
    if homes is None:
        homes = (patches.cumsum() - patches // 2) * world_size // max(patches.sum(), 1)
    # A block costs about 24 width^2 per patch in products and 4 width per two patches in attention.
    costs = patches * (6 * tower_width + patches)
    encoders = np.full(len(costs), -1)
    loads = [(0, rank) for rank in range(world_size)]
    for cost in np.unique(costs)[::-1].tolist():
        pairs = np.flatnonzero(costs == cost)
        quota = np.zeros(world_size, dtype=np.int64)
        for _ in pairs:
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + cost, rank))
            quota[rank] += 1
        for pair in pairs:
            if quota[homes[pair]]:
                encoders[pair] = homes[pair]
                quota[homes[pair]] -= 1
        encoders[pairs[encoders[pairs] < 0]] = np.repeat(np.arange(world_size), quota)
    return encoders


def home_ranks(pair_features: Ints, features: Ints, owners: Ints) -> Ints:
    """Return for each pair the rank that holds its middle token."""
    owner_of_feature = np.zeros(pair_features.sum(), dtype=np.int64)
    owner_of_feature[features[features != TEXT]] = owners[features != TEXT]
    return owner_of_feature[offsets_of(pair_features)[:-1] + pair_features // 2]


@dataclass(frozen=True)
class FeatureRoute:
    """One rank's part in moving each feature to the ranks whose tokens use it, and to no other."""

    send: Ints  # the features that the rank encoded, in the order of their destinations
    send_counts: Sequence[int]
    receive_counts: Sequence[int]
    place: Ints  # for each token of the rank, its feature among those received, or TEXT


def route_features(encoders: Ints, features: Ints, owners: Ints, rank: int, world_size: int) -> FeatureRoute:
    """Plan one rank's part. `encoders` has each feature's rank; `features` and `owners` are for each token."""
    count = max(len(encoders), 1)
    visual = features != TEXT
    destination, feature = np.divmod(np.unique(owners[visual] * count + features[visual]), count)
    outgoing = encoders[feature] == rank
    encoded_index = np.cumsum(encoders == rank) - 1

    incoming = feature[destination == rank]
    received_index = np.full(count + 1, TEXT)  # the extra entry is what TEXT, as an index, picks
    received_index[incoming[np.argsort(encoders[incoming], kind="stable")]] = np.arange(len(incoming))
    return FeatureRoute(
        send=encoded_index[feature[outgoing]],
        send_counts=np.bincount(destination[outgoing], minlength=world_size).tolist(),
        receive_counts=np.bincount(encoders[incoming], minlength=world_size).tolist(),
        place=received_index[features[owners == rank]],
    )

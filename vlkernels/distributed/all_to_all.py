"""All-to-all (Ulysses): a group of ranks trades its tokens of all heads for the group's tokens of some heads."""

from collections.abc import Sequence

import numpy as np
import torch
from einops import rearrange, repeat
from torch import Tensor

from vlkernels.distributed.communicator import Communicator, exchange_rows
from vlkernels.layout.limits import whole_number
from vlkernels.layout.rules import cheapest_ulysses_size, ulysses_sizes
from vlkernels.layout.spans import Ints
from vlkernels.ops.rows import RowMap, place_rows


class UlyssesGroup:
    """`size` consecutive ranks. From `split_heads` to `join_heads` each holds all the group's tokens, ascending."""

    def __init__(self, comm: Communicator, size: int, owners: Ints, device: torch.device) -> None:
        self._comm, self._size = comm, size
        in_group = np.arange(comm.size) // size == comm.rank // size
        counts = np.bincount(owners, minlength=comm.size)
        self._own_counts = (in_group * counts[comm.rank]).tolist()
        self._peer_counts = (in_group * counts).tolist()
        by_rank = np.argsort(owners[in_group[owners]], kind="stable")
        self._to_rank_order = RowMap(by_rank, len(by_rank), device)
        self._to_pack_order = RowMap(np.argsort(by_rank), len(by_rank), device)

    def split_heads(self, tensors: Sequence[Tensor], backend: str) -> Sequence[Tensor]:
        """Turn each [own tokens, heads, dim] into [group's tokens, heads / size, dim], repeating too few heads."""
        tensors = [
            repeat(x, "t h d -> t (h c) d", c=self._size // x.shape[1]) if x.shape[1] < self._size else x
            for x in tensors
        ]
        parts = [rearrange(x, "t (u h) d -> u t h d", u=self._size) for x in tensors]
        message = rearrange(torch.cat(parts, dim=2), "u t h d -> (u t) (h d)")
        received = exchange_rows(message, self._own_counts, self._peer_counts, self._comm)
        rows = place_rows(received, self._to_pack_order, backend)
        return rows.unflatten(1, (-1, tensors[0].shape[2])).split([part.shape[2] for part in parts], dim=1)

    def join_heads(self, out: Tensor, backend: str) -> Tensor:
        """Turn [group's tokens, heads / size, dim] back into [own tokens, heads, dim]."""
        message = place_rows(out.flatten(1), self._to_rank_order, backend)
        rows = exchange_rows(message, self._peer_counts, self._own_counts, self._comm)
        return rearrange(rows, "(u t) (h d) -> t (u h) d", u=self._size, d=out.shape[2])


def check_ulysses_size(size: int, world_size: int, heads: int, kv_heads: int) -> int:
    allowed = ulysses_sizes(world_size, heads, kv_heads)
    if whole_number(size, "all_to_all", least=1) not in allowed:
        raise ValueError(
            f"all_to_all={size} does not fit {world_size} ranks with {heads} query and {kv_heads} key-value heads; "
            f"use one of {allowed}, or None to have it picked"
        )
    return int(size)


def best_ulysses_size(nodes: Sequence[int], heads: int, kv_heads: int) -> int:
    """Pick the size that sends least. `nodes` has a number for each rank, equal for the ranks of one node."""

    def stays_in_a_node(size: int) -> bool:
        return all(node == nodes[rank - rank % size] for rank, node in enumerate(nodes))

    return cheapest_ulysses_size(len(nodes), heads, kv_heads, stays_in_a_node)

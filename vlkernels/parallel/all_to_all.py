"""All-to-all (Ulysses): a team of ranks trades its tokens of all heads for the team's tokens of some heads."""

from collections.abc import Sequence

import numpy as np
import torch
from einops import rearrange, repeat
from torch import Tensor

from vlkernels.layout.spans import Ints
from vlkernels.limits import whole_number
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.parallel.peers import Peers, exchange_rows


class Team:
    """`size` consecutive ranks. Between `split_heads` and `join_heads` each holds all the team's rows, ascending."""

    def __init__(self, peers: Peers, size: int, owners: Ints, device: torch.device) -> None:
        self._peers, self._size = peers, size
        in_team = np.arange(peers.size) // size == peers.rank // size
        counts = np.bincount(owners, minlength=peers.size)
        self._mine = (in_team * counts[peers.rank]).tolist()
        self._theirs = (in_team * counts).tolist()
        by_rank = np.argsort(owners[in_team[owners]], kind="stable")
        self._to_rank_order = RowMap(by_rank, len(by_rank), device)
        self._to_pack_order = RowMap(np.argsort(by_rank), len(by_rank), device)

    def split_heads(self, q: Tensor, k: Tensor, v: Tensor, backend: str) -> Sequence[Tensor]:
        if (copies := self._size // k.shape[1]) > 1:  # fewer key-value heads than ranks: several ranks get each
            k, v = (repeat(x, "t h d -> t (h c) d", c=copies) for x in (k, v))
        parts = [rearrange(x, "t (u h) d -> u t h d", u=self._size) for x in (q, k, v)]
        message = rearrange(torch.cat(parts, dim=2), "u t h d -> (u t) (h d)")
        rows = place_rows(exchange_rows(message, self._mine, self._theirs, self._peers), self._to_pack_order, backend)
        return rows.unflatten(1, (-1, q.shape[2])).split([part.shape[2] for part in parts], dim=1)

    def join_heads(self, out: Tensor, backend: str) -> Tensor:
        message = place_rows(out.flatten(1), self._to_rank_order, backend)
        rows = exchange_rows(message, self._theirs, self._mine, self._peers)
        return rearrange(rows, "(u t) (h d) -> t (u h) d", u=self._size, d=out.shape[2])


def team_sizes(world_size: int, heads: int, kv_heads: int) -> list[int]:
    """The sizes that the head counts allow. 1 is the plain ring and `world_size` is plain all-to-all."""
    return [
        size
        for size in range(1, world_size + 1)
        if world_size % size == 0 and heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)
    ]


def check_team_size(size: int, world_size: int, heads: int, kv_heads: int) -> int:
    allowed = team_sizes(world_size, heads, kv_heads)
    if whole_number(size, "all_to_all", least=1) not in allowed:
        raise ValueError(
            f"all_to_all={size} does not fit {world_size} ranks with {heads} query and {kv_heads} key-value heads; "
            f"use one of {allowed}, or None to have it picked"
        )
    return int(size)


def best_team_size(nodes: Sequence[int], heads: int, kv_heads: int) -> int:
    """The size that sends the least, of those whose teams each lie within one node."""

    def heads_sent_per_token(size: int) -> float:
        kv = 2 * max(kv_heads, size)
        return (2 * heads + kv) * (size - 1) / size + kv * (len(nodes) // size - 1)

    def stays_in_a_node(size: int) -> bool:
        return all(node == nodes[rank - rank % size] for rank, node in enumerate(nodes))

    return min(filter(stays_in_a_node, team_sizes(len(nodes), heads, kv_heads)), key=heads_sent_per_token)

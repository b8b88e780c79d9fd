"""An inference engine's own tower, called on a few frame pairs at a time and writing into one output."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from vlkernels.packing.chunks import Piece, pairs_of, patches_in, plan_chunks
from vlkernels.packing.clips import Clip
from vlkernels.packing.placement import place_pairs
from vlkernels.runtime.tower import encode_chunks, grids_of

Grids = Sequence[Sequence[int]]
Encode = Callable[[Tensor, list[list[int]]], Tensor]  # takes [patches, values] and their grids to [tokens, width]


class EngineGroup(Protocol):
    """The part of an engine's tensor-parallel group that is used here."""

    rank_in_group: int
    world_size: int

    def broadcast(self, tensor: Tensor, src: int) -> object: ...


def encode_in_chunks(encode: Encode, pixels: Tensor, grids: Grids, budget: int) -> Tensor:
    """Call `encode` on at most `budget` patches at a time, in whole frame pairs, and join the results."""
    chunks = plan_chunks(_pairs(pixels, grids), budget)
    if len(chunks) <= 1:
        return encode(pixels, [list(grid) for grid in grids])
    parts = iter(pixels.split([patches_in(chunk) for chunk in chunks]))
    (out,) = encode_chunks(chunks, lambda chunk: [encode(next(parts), grids_of(chunk))], [], len(chunks))
    return out


def encode_across_ranks(tower: Any, pixels: Tensor, grids: Grids, budget: int, ranks: EngineGroup) -> Tensor:
    """Encode this rank's share of the frame pairs, and return all the features. Each rank has the tower and pixels."""
    pairs, per_token = _pairs(pixels, grids), tower.spatial_merge_size**2
    patches = np.array([pair.patches for pair in pairs], dtype=np.int64)
    encoders = place_pairs(patches, tower.hidden_size, ranks.world_size).tolist()

    out = torch.empty((len(pixels) // per_token, tower.out_hidden_size), dtype=tower.dtype, device=tower.device)
    runs, done = [], 0
    for encoder, run in groupby(zip(encoders, pairs, strict=True), key=lambda item: item[0]):
        first = done
        for chunk in plan_chunks([pair for _, pair in run], budget):
            start, done = done, done + patches_in(chunk)
            if encoder == ranks.rank_in_group:
                out[start // per_token : done // per_token] = tower(pixels[start:done], grids_of(chunk))
        runs.append((out[first // per_token : done // per_token], encoder))
    for features, encoder in runs:  # only now, or the ranks would take turns at encoding
        ranks.broadcast(features, encoder)
    return out


def _pairs(pixels: Tensor, grids: Grids) -> list[Piece]:
    patches = [pairs * rows * columns for pairs, rows, columns in grids]
    if sum(patches) != len(pixels):
        raise ValueError(
            f"the tower got {len(pixels)} patches, but their grids {list(grids)} give {sum(patches)}; "
            "pass the two from the same processor call"
        )
    return pairs_of(Clip((t, h, w), part, b"") for (t, h, w), part in zip(grids, pixels.split(patches), strict=True))

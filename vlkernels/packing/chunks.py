"""Cutting the tower's work into chunks of whole frame pairs. Attention stays inside a pair, so this is exact."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vlkernels.packing.clips import Clip, Geometry

DEFAULT_CHUNK_PATCHES = 8192


@dataclass(frozen=True)
class Piece:
    """Consecutive frame pairs of one clip."""

    clip: Clip
    first_pair: int
    pairs: int

    @property
    def patches(self) -> int:
        return self.pairs * self.clip.pair_patches


Chunk = list[Piece]


def pairs_of(clips: Iterable[Clip]) -> list[Piece]:
    return [Piece(clip, pair, 1) for clip in clips for pair in range(clip.grid[0])]


def plan_chunks(pairs: Iterable[Piece], budget: int) -> list[Chunk]:
    """Fill chunks in order with up to `budget` patches, and always with at least one pair."""
    chunks: list[Chunk] = []
    room = 0
    for pair in pairs:
        if pair.patches > room:
            chunks.append([])
            room = budget
        room -= pair.patches
        chunk = chunks[-1]
        if chunk and chunk[-1].clip is pair.clip and chunk[-1].first_pair + chunk[-1].pairs == pair.first_pair:
            chunk[-1] = replace(chunk[-1], pairs=chunk[-1].pairs + 1)
        else:
            chunk.append(pair)
    return chunks


def patches_in(chunk: Chunk) -> int:
    return sum(piece.patches for piece in chunk)


def spare_chunk(geometry: Geometry, device: torch.device) -> Chunk:
    """The smallest image there is."""
    pixels = torch.zeros(geometry.merge**2, geometry.row_width, device=device)
    return [Piece(Clip((1, geometry.merge, geometry.merge), pixels, b""), 0, 1)]


def encode_chunks(
    chunks: Sequence[Chunk], encode: Callable[[Chunk], Sequence[Tensor]], spare: Chunk, calls: int
) -> list[Tensor]:
    """Each output of `encode`, over all chunks end to end. No second copy of an output ever exists.

    `encode` is called `calls` times, on `spare` once the chunks run out. The spare's rows are dropped but stay in
    the graph, so a rank with few frames or none makes the same collective calls as the others in both directions.
    """
    total = sum(map(patches_in, chunks))
    buffers: list[Tensor] = []
    done = 0
    for index in range(calls):
        chunk = chunks[index] if index < len(chunks) else spare
        patches = patches_in(chunk)
        kept = patches if index < len(chunks) else 0
        for level, rows in enumerate(encode(chunk)):
            per_row = patches // len(rows)
            if index == 0:
                buffers.append(rows.new_empty((total // per_row, rows.shape[1])))
            buffers[level] = _WriteRows.apply(buffers[level], rows[: kept // per_row], done // per_row)
        done += kept
    return buffers


class _WriteRows(torch.autograd.Function):
    """`buffer[start:] = rows` for rows that are written once. Slice assignment would copy the whole gradient."""

    @staticmethod
    def forward(ctx: Any, buffer: Tensor, rows: Tensor, start: int) -> Tensor:
        ctx.rows = slice(start, start + len(rows))
        buffer[ctx.rows] = rows
        ctx.mark_dirty(buffer)
        return buffer

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, grad[ctx.rows], None

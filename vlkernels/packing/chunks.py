"""Splitting the tower's work into chunks of whole frame pairs. Attention stays inside a pair, so this is exact."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from vlkernels.packing.clips import Clip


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


def plan_chunks(pairs: Iterable[Piece], max_patches: int) -> list[Chunk]:
    """Fill chunks in order with up to `max_patches` patches, and always with at least one pair."""
    chunks: list[Chunk] = []
    room = 0
    for pair in pairs:
        if pair.patches > room:
            chunks.append([])
            room = max_patches
        room -= pair.patches
        chunk = chunks[-1]
        if chunk and chunk[-1].clip is pair.clip and chunk[-1].first_pair + chunk[-1].pairs == pair.first_pair:
            chunk[-1] = replace(chunk[-1], pairs=chunk[-1].pairs + 1)
        else:
            chunk.append(pair)
    return chunks


def patches_in(chunk: Chunk) -> int:
    return sum(piece.patches for piece in chunk)

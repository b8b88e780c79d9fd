"""Running any vision tower a chunk of frame pairs at a time, in memory that does not grow with the frames."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn

from vlkernels.layout.transfers import has_values
from vlkernels.ops.derivatives import first_order
from vlkernels.ops.module_state import ModuleState
from vlkernels.packing.architecture import Geometry
from vlkernels.packing.chunks import Chunk, Piece, patches_in
from vlkernels.packing.clips import CHANGED_PIXELS, Clip
from vlkernels.runtime.recompute import recomputed
from vlkernels.runtime.weight_guard import checksum


class TowerWork:
    """One rank's chunks, and how many calls to make. It is no dataclass: FSDP would copy one, and cast its pixels."""

    def __init__(self, chunks: list[Chunk], calls: int) -> None:
        self.chunks, self.calls = chunks, calls


def is_trained(tower: nn.Module) -> bool:
    """Tell whether a call of the module now would give any of its parameters a gradient."""
    return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in tower.parameters())


def tower_grad_mode(tower: nn.Module, work: TowerWork) -> AbstractContextManager[object]:
    """Turn autograd off inside, unless the tower or the pixels are trained."""
    pixels_trained = any(piece.clip.pixels.requires_grad for chunk in work.chunks for piece in chunk)
    return torch.set_grad_enabled(is_trained(tower) or (torch.is_grad_enabled() and pixels_trained))


def run_tower(
    tower: nn.Module,
    work: TowerWork,
    geometry: Geometry,
    encode: Callable[[Chunk, Tensor], Sequence[Tensor]],
    weight: Tensor,
) -> list[Tensor]:
    """Return the features and then each DeepStack level's. If there are several chunks, backward runs each again.

    `encode(chunk, weight)` runs `tower` on one chunk, whose pixels `patch_rows` gives. `weight` is any tensor on the
    tower's device and in its dtype.
    """
    with tower_grad_mode(tower, work):
        state = ModuleState(tower)

        def run(chunk: Chunk) -> Sequence[Tensor]:
            if work.calls == 1 or not torch.is_grad_enabled():
                return encode(chunk, weight)
            return recomputed(partial(encode_unchanged, chunk, _pixel_checksums(chunk)), weight, state=state)

        def encode_unchanged(chunk: Chunk, checksums: list[Tensor], weight: Tensor) -> Sequence[Tensor]:
            is_second_run = torch._C._current_graph_task_id() != -1
            if is_second_run and not all(map(torch.equal, checksums, _pixel_checksums(chunk))):
                raise RuntimeError(CHANGED_PIXELS)
            return encode(chunk, weight)

        return encode_chunks(work.chunks, run, spare_chunk(geometry, weight.device), work.calls)


def _pixel_checksums(chunk: Chunk) -> list[Tensor]:
    """Checksum the chunk's pixels, since a write through NumPy, as by a loader, moves no version counter."""
    sums = []
    for piece in chunk:
        pixels = piece.clip.pixels.detach()
        per_pair = ceil(len(pixels) / piece.clip.grid[0])
        if has_values(part := pixels[piece.first_pair * per_pair :][: piece.pairs * per_pair]):
            sums.append(checksum(part))
    return sums


def patch_rows(chunk: Chunk, like: Tensor) -> Tensor:
    """Return the chunk's pixels, [patches, values], with `like`'s device and dtype."""
    return joined([piece.clip.rows(piece.first_pair, piece.pairs, like.device, like.dtype) for piece in chunk])


def grids_of(chunk: Chunk) -> list[list[int]]:
    return [[piece.pairs, *piece.clip.grid[1:]] for piece in chunk]


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def spare_chunk(geometry: Geometry, device: torch.device) -> Chunk:
    """Make the smallest image there is, for a call that a rank has no frames for."""
    pixels = torch.zeros(geometry.merge**2, geometry.row_width, device=device)
    return [Piece(Clip((1, geometry.merge, geometry.merge), pixels, b""), 0, 1)]


def encode_chunks(
    chunks: Sequence[Chunk], encode: Callable[[Chunk], Sequence[Tensor]], spare: Chunk, calls: int
) -> list[Tensor]:
    """Return each output of `encode`, over all chunks end to end. No second copy of an output ever exists.

    `encode` is called `calls` times, on `spare` once the chunks run out. The spare's outputs are dropped but stay in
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
            per_output = patches // len(rows)
            if index == 0:
                buffers.append(rows.new_empty((total // per_output, rows.shape[1])))
            buffers[level] = _WriteRows.apply(buffers[level], rows[: kept // per_output], done // per_output)
        done += kept
    return buffers


class _WriteRows(torch.autograd.Function):
    """Does `buffer[start:] = rows` for rows that are written once. Slice assignment would copy the whole gradient."""

    @staticmethod
    def forward(ctx: Any, buffer: Tensor, rows: Tensor, start: int) -> Tensor:
        ctx.rows = slice(start, start + len(rows))
        buffer[ctx.rows] = rows
        ctx.mark_dirty(buffer)
        return buffer

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, grad[ctx.rows], None

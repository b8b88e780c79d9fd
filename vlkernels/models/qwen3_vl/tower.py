"""The vision tower in chunks of frame pairs, on Transformers' own blocks and mergers. This is its `TowerCode`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.functional import embedding

from vlkernels.layout.mask import Mask
from vlkernels.layout.transfers import to_device
from vlkernels.models.block_checkpoints import BlockRunner
from vlkernels.models.grid_towers import grid_sizes, is_large, patch_places, replacements_with, rotation_at
from vlkernels.models.qwen3_vl import vision_block
from vlkernels.packing.architecture import geometry_of
from vlkernels.packing.chunks import Chunk
from vlkernels.runtime.tower import TowerWork, joined, patch_rows, run_tower, tower_grad_mode

if TYPE_CHECKING:
    from transformers import Qwen3VLVisionModel


class _GridTables(NamedTuple):
    """What all frame pairs of one size have in common."""

    embedding: Tensor  # [patches, width]
    cos: Tensor  # [patches, head size]
    sin: Tensor


def replacements(tower: "Qwen3VLVisionModel") -> list[tuple[nn.Module, Callable[..., object]]]:
    return replacements_with(tower, vision_block.block_forward)


def encode(tower: "Qwen3VLVisionModel", work: TowerWork, device: torch.device, with_last_hidden: bool) -> list[Tensor]:
    config, geometry = tower.config, geometry_of(tower.config)
    activations_per_patch = config.depth * (10 * config.hidden_size + 2 * config.intermediate_size)
    deepstack_blocks = getattr(tower, "deepstack_visual_indexes", ())

    def encode_chunk(chunk: Chunk, weight: Tensor) -> list[Tensor]:
        def per_patch(name: str) -> Tensor:
            return joined([getattr(tables[piece.clip.grid[1:]], name).repeat(piece.pairs, 1) for piece in chunk])

        hidden = tower.patch_embed(patch_rows(chunk, weight))  # [patches, width]
        hidden = hidden + per_patch("embedding").to(hidden.dtype)
        rotation = per_patch("cos"), per_patch("sin")
        mask = Mask.bidirectional([piece.clip.pair_patches for piece in chunk for _ in range(piece.pairs)])
        must_recompute = is_large(chunk, activations_per_patch)
        deepstack = []
        for index, block in enumerate(blocks):
            hidden = block(mask, hidden, rotation, must_recompute)
            if index in deepstack_blocks:
                deepstack.append(tower.deepstack_merger_list[deepstack_blocks.index(index)](hidden))
        return [tower.merger(hidden), *deepstack, *([hidden] if with_last_hidden else [])]

    with tower_grad_mode(tower, work):
        learned = tower.pos_embed(torch.arange(config.num_position_embeddings, device=device))
        tables = {size: _grid_tables(tower, learned, *size) for size in grid_sizes(work, geometry)}
        blocks = [BlockRunner(block) for block in tower.blocks]
        return run_tower(tower, work, geometry, encode_chunk, learned)


def _grid_tables(tower: "Qwen3VLVisionModel", learned: Tensor, rows: int, columns: int) -> _GridTables:
    corners, weights = (to_device(x, learned.device) for x in _position_interpolation(tower, rows, columns))
    mixed = (embedding(corners, learned) * weights[..., None]).sum(1)
    return _GridTables(mixed, *rotation_at(tower, patch_places(rows, columns, tower.spatial_merge_size), learned))


def _position_interpolation(tower: "Qwen3VLVisionModel", rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries of the learned position table that each patch mixes, and their weights: [patches, corners]."""
    side, merge = tower.num_grid_per_side, tower.spatial_merge_size
    if hasattr(tower, "interpolation_mode"):
        from transformers.vision_utils import get_vision_interpolation_indices_and_weights as interpolation

        how = tower.interpolation_mode, tower.interpolation_align_corners
        with unset_fake_temporarily(), torch.device("cpu"):
            corners, weights = interpolation(torch.tensor([[1, rows, columns]]), side, *how, merge)
            return corners.numpy(), weights.numpy()
    # Earlier releases of Transformers are always bilinear, with aligned corners.
    places = patch_places(rows, columns, merge) * (side - 1) / np.maximum([rows - 1, columns - 1], 1)
    neighbours = places.astype(np.int64)[:, None] + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    weights = (1 - abs(neighbours - places[:, None])).prod(axis=2).astype(np.float32)
    return np.minimum(neighbours, side - 1) @ [side, 1], weights

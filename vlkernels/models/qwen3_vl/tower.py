"""The vision tower in chunks of frame pairs, on Transformers' own blocks and mergers. This is its `TowerCode`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.functional import embedding

from vlkernels.frameworks.wrapped_modules import peft_copies, unwrapped
from vlkernels.layout.mask import Mask
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.models.qwen3_vl import vision_block
from vlkernels.models.qwen3_vl.block_checkpoints import BlockRunner
from vlkernels.packing.architecture import Geometry, geometry_of
from vlkernels.packing.chunks import Chunk, patches_in
from vlkernels.runtime.tower import TowerWork, joined, patch_rows, run_tower, tower_grad_mode

if TYPE_CHECKING:
    from transformers import Qwen3VLVisionModel

# Above this many activation values in a chunk (0.5 GiB in bf16), its blocks are also recomputed one by one.
CHUNK_ACTIVATIONS = 2**28


class _GridTables(NamedTuple):
    """What all frame pairs of one size have in common."""

    embedding: Tensor  # [patches, width]
    cos: Tensor  # [patches, head size]
    sin: Tensor


def replacements(tower: "Qwen3VLVisionModel") -> list[tuple[nn.Module, Callable[..., object]]]:
    return with_blocks(tower, vision_block.block_forward)


def with_blocks(
    tower: "Qwen3VLVisionModel", block_forward: Callable[..., Tensor]
) -> list[tuple[nn.Module, Callable[..., object]]]:
    """List the replacements in a tower with this patch embedding and this attention, whatever else its blocks do."""
    blocks = unwrapped(tower.blocks, "attn")
    return [
        *((embed, vision_block.patch_embed_forward) for embed in peft_copies([tower.patch_embed])),
        *((block, block_forward) for block in blocks),
        *((attention, vision_block.attention_forward) for attention in peft_copies(block.attn for block in blocks)),
    ]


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
        must_recompute = patches_in(chunk) * activations_per_patch > CHUNK_ACTIVATIONS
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


def grid_sizes(work: TowerWork, geometry: Geometry) -> list[tuple[int, int]]:
    """List each distinct grid of the work's frame pairs, as its rows and columns of patches."""
    sizes = [piece.clip.grid[1:] for chunk in work.chunks for piece in chunk]
    if work.calls > len(work.chunks):  # the other calls get the spare chunk
        sizes.append((geometry.merge, geometry.merge))
    return list(dict.fromkeys(sizes))


def _grid_tables(tower: "Qwen3VLVisionModel", learned: Tensor, rows: int, columns: int) -> _GridTables:
    corners, weights = (to_device(x, learned.device) for x in _position_interpolation(tower, rows, columns))
    mixed = (embedding(corners, learned) * weights[..., None]).sum(1)
    return _GridTables(mixed, *rotation_at(tower, patch_places(rows, columns, tower.spatial_merge_size), learned))


def rotation_at(tower: "Qwen3VLVisionModel", places: Ints, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines, [patches, head size] on `like`'s device, for patches at [patches, 2] places."""
    positions = to_device(places, like.device)
    rotary = tower.rotary_emb if hasattr(tower, "rotary_emb") else tower.rotary_pos_emb
    if hasattr(rotary, "config"):
        return rotary(like, positions)
    # In earlier releases of Transformers the tower computes the angles itself.
    angles = (positions[..., None] * rotary.inv_freq.float()).flatten(1).repeat(1, 2)
    return angles.cos(), angles.sin()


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


def patch_places(rows: int, columns: int, merge: int) -> Ints:
    """Return each patch's row and column, [patches, 2], in the processor's order: one merged token after another."""
    places = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    return places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

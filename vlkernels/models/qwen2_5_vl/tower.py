"""The vision tower in chunks of frame pairs, on Transformers' own blocks and merger. This is its `TowerCode`.

As in the stock tower, the blocks get a pair's tokens window by window, and the features are put back in order.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vlkernels.layout.mask import Mask
from vlkernels.layout.spans import offsets_of
from vlkernels.layout.transfers import to_device
from vlkernels.models.block_checkpoints import BlockRunner
from vlkernels.models.grid_towers import grid_sizes, is_large, patch_places, replacements_with, rotation_at
from vlkernels.models.qwen2_5_vl.vision_block import block_forward
from vlkernels.models.qwen2_5_vl.windows import Windows, pair_windows
from vlkernels.packing.architecture import geometry_of
from vlkernels.packing.chunks import Chunk
from vlkernels.runtime.tower import TowerWork, joined, patch_rows, run_tower, tower_grad_mode

if TYPE_CHECKING:
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel as Tower


class _GridTables(NamedTuple):
    """What all frame pairs of one size have in common."""

    windows: Windows
    cos: Tensor  # [patches, head size], window by window
    sin: Tensor


def replacements(tower: "Tower") -> list[tuple[nn.Module, Callable[..., object]]]:
    return replacements_with(tower, block_forward)


def encode(tower: "Tower", work: TowerWork, device: torch.device, with_last_hidden: bool) -> list[Tensor]:
    config, geometry = tower.config, geometry_of(tower.config)
    activations_per_patch = config.depth * (10 * config.hidden_size + 3 * config.intermediate_size)

    def encode_chunk(chunk: Chunk, weight: Tensor) -> list[Tensor]:
        pairs = [tables[piece.clip.grid[1:]] for piece in chunk for _ in range(piece.pairs)]
        starts = offsets_of(np.array([len(pair.windows.order) for pair in pairs]))
        order = np.concatenate([start + pair.windows.order for start, pair in zip(starts, pairs, strict=False)])
        by_window, back = to_device(np.stack([order, np.argsort(order)]), weight.device)  # [tokens] each
        rotation = joined([pair.cos for pair in pairs]), joined([pair.sin for pair in pairs])
        whole_pairs = Mask.bidirectional([len(pair.cos) for pair in pairs])
        windows = Mask.bidirectional([patches for pair in pairs for patches in pair.windows.patches])
        must_recompute = is_large(chunk, activations_per_patch)

        hidden = tower.patch_embed(patch_rows(chunk, weight))  # [patches, width]
        hidden = hidden.unflatten(0, (len(order), -1)).index_select(0, by_window).flatten(0, 1)
        for index, block in enumerate(blocks):
            mask = whole_pairs if index in tower.fullatt_block_indexes else windows
            hidden = block(mask, hidden, rotation, must_recompute)
        return [tower.merger(hidden).index_select(0, back), *([hidden] if with_last_hidden else [])]

    with tower_grad_mode(tower, work):
        like = torch.empty(0, device=device, dtype=tower.dtype)
        tables = {size: _grid_tables(tower, like, *size) for size in grid_sizes(work, geometry)}
        blocks = [BlockRunner(block) for block in tower.blocks]
        return run_tower(tower, work, geometry, encode_chunk, like)


def _grid_tables(tower: "Tower", like: Tensor, rows: int, columns: int) -> _GridTables:
    merge = tower.spatial_merge_size
    windows = pair_windows(rows, columns, merge, tower.window_size // merge // tower.patch_size)
    places = patch_places(rows, columns, merge).reshape(-1, merge**2, 2)[windows.order].reshape(-1, 2)
    return _GridTables(windows, *rotation_at(tower, places, like))

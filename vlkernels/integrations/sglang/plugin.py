"""The one hook that the plugin puts in SGLang, around Qwen3-VL's tower."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vlkernels.frameworks.requirements import SGLANG
from vlkernels.generation.engine_tower import Grids, encode_in_chunks
from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES

if TYPE_CHECKING:
    from sglang.srt.models.qwen3_vl import Qwen3VLMoeVisionModel

_TOWER, _HOOKS = "sglang.srt.models.qwen3_vl.Qwen3VLMoeVisionModel.forward", "sglang.srt.plugins.hook_registry"
_vision_chunk: int | None = None  # until the hook is installed


def install(vision_chunk: int | None) -> None:
    """Install through SGLang's own registry. A later call changes only the chunk, and a refused one nothing."""
    global _vision_chunk
    if _vision_chunk is None:
        SGLANG.warn_if_untested()
        registry, around = SGLANG.require(f"{_HOOKS}.HookRegistry", f"{_HOOKS}.HookType.AROUND")
        SGLANG.require(f"{_TOWER}(self, x, grid_thw)")
        registry.register(_TOWER, _tower_forward, around)
    _vision_chunk = vision_chunk or DEFAULT_CHUNK_PATCHES


def _tower_forward(
    stock: Callable[..., Tensor], tower: "Qwen3VLMoeVisionModel", x: Tensor, grid_thw: Tensor | list[list[int]]
) -> Tensor:
    def encode(patches: Tensor, grids: Grids) -> Tensor:
        return stock(tower, patches, torch.tensor(grids, device="cpu"))

    # As enable_precise_embedding_interpolation. Without it, SGLang's positions are not those the model was trained on.
    tower.align_corners = True
    grids = grid_thw if isinstance(grid_thw, list) else grid_thw.tolist()
    return encode_in_chunks(encode, x, grids, _vision_chunk or DEFAULT_CHUNK_PATCHES)

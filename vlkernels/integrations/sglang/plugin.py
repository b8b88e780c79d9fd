"""The hooks that the plugin puts in SGLang, around the towers of Qwen3-VL and Qwen2.5-VL."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vlkernels.frameworks.requirements import SGLANG
from vlkernels.generation.engine_tower import Grids, encode_in_chunks
from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES

if TYPE_CHECKING:
    from sglang.srt.models.qwen2_5_vl import Qwen2_5_VisionTransformer
    from sglang.srt.models.qwen3_vl import Qwen3VLMoeVisionModel

_MODELS, _HOOKS = "sglang.srt.models", "sglang.srt.plugins.hook_registry"
_vision_chunk: int | None = None  # until the hooks are installed


def install(vision_chunk: int | None) -> None:
    """Install through SGLang's own registry. A later call changes only the chunk, and a refused one nothing."""
    global _vision_chunk
    if _vision_chunk is None:
        towers = {
            f"{_MODELS}.qwen3_vl.Qwen3VLMoeVisionModel.forward": _qwen3_vl_forward,
            f"{_MODELS}.qwen2_5_vl.Qwen2_5_VisionTransformer.forward": _qwen2_5_vl_forward,
        }
        SGLANG.warn_if_untested()
        registry, around = SGLANG.require(f"{_HOOKS}.HookRegistry", f"{_HOOKS}.HookType.AROUND")
        SGLANG.require(*(f"{path}(self, x, grid_thw)" for path in towers))
        for path, forward in towers.items():
            registry.register(path, forward, around)
    _vision_chunk = vision_chunk or DEFAULT_CHUNK_PATCHES


def _qwen3_vl_forward(
    stock: Callable[..., Tensor], tower: "Qwen3VLMoeVisionModel", x: Tensor, grid_thw: Tensor | Grids
) -> Tensor:
    # As enable_precise_embedding_interpolation. Without it, SGLang's positions are not those the model was trained on.
    tower.align_corners = True
    return _in_chunks(partial(stock, tower), x, grid_thw)


def _qwen2_5_vl_forward(
    stock: Callable[..., Tensor], tower: "Qwen2_5_VisionTransformer", x: Tensor, grid_thw: Tensor | Grids
) -> Tensor:
    """Give each frame pair a grid of its own. SGLang 0.5 attends across a grid's pairs, which the model does not."""

    def forward(patches: Tensor, grids: Tensor) -> Tensor:
        pairs = grids.repeat_interleave(grids[:, 0], dim=0)
        pairs[:, 0] = 1
        return stock(tower, patches, pairs)

    return _in_chunks(forward, x, grid_thw)


def _in_chunks(forward: Callable[[Tensor, Tensor], Tensor], x: Tensor, grid_thw: Tensor | Grids) -> Tensor:
    def encode(patches: Tensor, grids: Grids) -> Tensor:
        return forward(patches, torch.tensor(grids, device="cpu"))

    grids = grid_thw.tolist() if isinstance(grid_thw, Tensor) else grid_thw
    return encode_in_chunks(encode, x, grids, _vision_chunk or DEFAULT_CHUNK_PATCHES)

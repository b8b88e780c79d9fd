"""What wraps vLLM's towers of Qwen3-VL and Qwen2.5-VL. Each public function takes the stock one first.

Neither attends across frame pairs, and Qwen2.5-VL's windows lie within a pair, so any run of whole pairs is a chunk.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from torch import Tensor, nn

from vlkernels.frameworks.wrapping import Function
from vlkernels.generation.engine_tower import Grids, encode_across_ranks, encode_in_chunks
from vlkernels.ops.add_layer_norm import add_layer_norm
from vlkernels.ops.choice import uses_kernel
from vlkernels.ops.rotary import rotate_qkv
from vlkernels.runtime.settings import Settings

if TYPE_CHECKING:
    from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VisionAttention, Qwen2_5_VisionTransformer
    from vllm.model_executor.models.qwen3_vl import Qwen3_VisionBlock, Qwen3_VisionTransformer

    Tower: TypeAlias = Qwen3_VisionTransformer | Qwen2_5_VisionTransformer

_STRIDED_ATTENTION = ("FLASH_ATTN", "TORCH_SDPA")  # the others assume the strides that vLLM's own rotation leaves

settings = Settings()


def tower_forward(
    stock: Function, tower: "Tower", x: Tensor, grid_thw: Tensor | list[list[int]], *, encoder_metadata: object = None
) -> Tensor:
    # Metadata comes with a CUDA graph of the encoder, whose size vLLM bounds itself.
    if encoder_metadata is not None or _has_adapters(tower):
        return stock(tower, x, grid_thw, encoder_metadata=encoder_metadata)
    grids = grid_thw if isinstance(grid_thw, list) else grid_thw.tolist()
    with _fused_blocks(tower):
        return encode_in_chunks(partial(stock, tower), x, grids, settings.vision_chunk)


def encode_data_parallel(
    stock: Function, vision_model: "Tower", pixel_values: Tensor, grid_thw_list: Grids, *, rope_type: str
) -> tuple[Tensor, ...]:
    from vllm.distributed import get_tp_group

    if _has_adapters(vision_model):
        return stock(vision_model, pixel_values, grid_thw_list, rope_type=rope_type)
    out = encode_across_ranks(vision_model, pixel_values, grid_thw_list, settings.vision_chunk, get_tp_group())
    return out.split([math.prod(grid) // vision_model.spatial_merge_size**2 for grid in grid_thw_list])


@contextmanager
def _fused_blocks(tower: "Tower") -> Iterator[None]:
    """Fuse Qwen3-VL's blocks for one call, except those that vLLM compiles or that something else has patched."""
    blocks = [block for block in tower.blocks if _is_stock(block)]
    blocks = [block for block in blocks if uses_kernel("add_layer_norm", settings.backend, block.norm2.weight)]
    for block in blocks:
        block.forward = partial(_block_forward, block)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def _is_stock(block: "Qwen3_VisionBlock") -> bool:
    eager = getattr(block, "do_not_compile", True) and "forward" not in vars(block)
    return eager and type(block).__name__ == "Qwen3_VisionBlock" and type(block.norm2) is nn.LayerNorm


def _block_forward(block: "Qwen3_VisionBlock", x: Tensor, **tables: Tensor) -> Tensor:
    """Run a block on [patches, 1, width]. The linear layers, the activation and the attention itself stay vLLM's."""
    attended, norm = _attend(block.attn, block.norm1(x), **tables), block.norm2
    hidden, normed = add_layer_norm(x[:, 0], attended[:, 0], norm.weight, norm.bias, norm.eps, settings.backend)
    return hidden[:, None] + block.mlp(normed[:, None])


def _attend(
    module: "Qwen2_5_VisionAttention",
    x: Tensor,
    rotary_pos_emb_cos: Tensor,
    rotary_pos_emb_sin: Tensor,
    **lengths: Tensor,
) -> Tensor:
    if module.attn.attn_backend.name not in _STRIDED_ATTENTION:
        return module(x, rotary_pos_emb_cos=rotary_pos_emb_cos, rotary_pos_emb_sin=rotary_pos_emb_sin, **lengths)
    qkv = module.qkv(x)[0].view(len(x), 3, -1, module.hidden_size_per_attention_head)
    q, k, v = rotate_qkv(qkv, rotary_pos_emb_cos.repeat(1, 2), rotary_pos_emb_sin.repeat(1, 2), settings.backend)
    return module.proj(module.attn(query=q[None], key=k[None], value=v[None], **lengths).reshape(len(x), 1, -1))[0]


def _has_adapters(tower: nn.Module) -> bool:
    """Look for LoRA adapters. vLLM maps them to the whole call's patches, so a chunk would get another request's."""
    adapted = any(hasattr(module, "punica_wrapper") for module in tower.modules())
    if adapted:
        warnings.warn("vlkernels: with enable_tower_connector_lora the tower is not chunked", stacklevel=2)
    return adapted

"""What the towers over a grid of patches have in common: the patch embedding, attention and its rotary tables.

A block takes the chunked path when its `cu_seqlens`, which says which patches see one another, is a `Mask`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import linear

from vlkernels.frameworks.transformers_overrides import is_plain, overridden
from vlkernels.frameworks.wrapped_modules import peft_copies, unwrapped
from vlkernels.layout.mask import Mask
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.ops.attention import attention
from vlkernels.ops.rotary import rotate_qkv
from vlkernels.packing.architecture import Geometry
from vlkernels.packing.chunks import Chunk, patches_in
from vlkernels.runtime.settings import ReplacedForward
from vlkernels.runtime.tower import TowerWork

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CHUNK_ACTIVATIONS = 2**28  # values, which are 0.5 GiB in bf16


def is_large(chunk: Chunk, activations_per_patch: int) -> bool:
    """Tell whether a chunk saves so much for backward that its blocks are also recomputed one by one."""
    return patches_in(chunk) * activations_per_patch > _CHUNK_ACTIVATIONS


def replacements_with(
    tower: "PreTrainedModel", block_forward: Callable[..., Tensor]
) -> list[tuple[nn.Module, Callable[..., object]]]:
    """List the tower's modules whose forward is replaced, each with its new one. The blocks' is the family's own."""
    blocks = unwrapped(tower.blocks, "attn")
    return [
        *((embed, patch_embed_forward) for embed in peft_copies([tower.patch_embed])),
        *((block, block_forward) for block in blocks),
        *((module, attention_forward) for module in peft_copies(block.attn for block in blocks)),
    ]


def grid_sizes(work: TowerWork, geometry: Geometry) -> list[tuple[int, int]]:
    """List each distinct grid of the work's frame pairs, as its rows and columns of patches."""
    sizes = [piece.clip.grid[1:] for chunk in work.chunks for piece in chunk]
    if work.calls > len(work.chunks):  # the other calls get the spare chunk
        sizes.append((geometry.merge, geometry.merge))
    return list(dict.fromkeys(sizes))


def rotation_at(tower: "PreTrainedModel", places: Ints, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines, [patches, head size] on `like`'s device, for patches at [patches, 2] places."""
    positions = to_device(places, like.device)
    rotary = tower.rotary_emb if hasattr(tower, "rotary_emb") else tower.rotary_pos_emb
    if hasattr(rotary, "config"):
        return rotary(like, positions)
    # In earlier releases of Transformers the tower computes the angles itself.
    angles = (positions[..., None] * rotary.inv_freq.float()).flatten(1).repeat(1, 2)
    return angles.cos(), angles.sin()


def patch_places(rows: int, columns: int, merge: int) -> Ints:
    """Return each patch's row and column, [patches, 2], in the processor's order: one merged token after another."""
    places = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    return places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def patch_embed_forward(call: ReplacedForward, hidden_states: Tensor) -> Tensor:
    """Run the convolution, whose stride is its kernel, as a matrix product on the same weight."""
    conv = call.module.proj
    if not is_plain(conv, "Conv3d") or overridden([call.module]):
        return call.stock(hidden_states)
    weight = conv.weight.flatten(1)
    return linear(hidden_states.reshape(-1, weight.shape[1]).to(weight.dtype), weight, conv.bias)


def attention_forward(call: ReplacedForward, *args: Tensor, **kwargs: tuple[Tensor, Tensor] | Mask) -> Tensor:
    """Run a block's attention on [patches, width]."""
    mask = kwargs.get("cu_seqlens")
    if not isinstance(mask, Mask):
        return call.stock(*args, **kwargs)
    module, backend, rotation = call.module, call.settings.backend, kwargs["position_embeddings"]
    assert not isinstance(rotation, Mask)
    qkv = module.qkv(*args).unflatten(1, (3, -1, module.head_dim))  # [patches, 3, heads, dim]
    q, k, v = rotate_qkv(qkv, *rotation, backend)
    return module.proj(attention(q, k, v, mask, module.scaling, backend).flatten(1))

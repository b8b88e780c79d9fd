"""The tower's patch embedding and blocks, on the fused kernels and the tower's own linear layers.

A block takes the chunked path when its `cu_seqlens`, which says where each frame pair ends, is a `Mask`.
"""

from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn.functional import linear

from vlkernels.frameworks.transformers_overrides import is_plain, overridden
from vlkernels.layout.mask import Mask
from vlkernels.ops.add_layer_norm import add_layer_norm, layer_norm
from vlkernels.ops.attention import attention
from vlkernels.ops.gelu import gelu
from vlkernels.ops.rotary import rotate_qkv
from vlkernels.runtime.settings import ReplacedForward

if TYPE_CHECKING:
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionMLP


def patch_embed_forward(call: ReplacedForward, hidden_states: Tensor) -> Tensor:
    """Run the convolution, whose stride is its kernel, as a matrix product on the same weight."""
    conv = call.module.proj
    if not is_plain(conv, "Conv3d") or overridden([call.module]):
        return call.stock(hidden_states)
    weight = conv.weight.flatten(1)
    return linear(hidden_states.reshape(-1, weight.shape[1]).to(weight.dtype), weight, conv.bias)


def block_forward(call: ReplacedForward, *args: Tensor, **kwargs: object) -> Tensor:
    """Run one block on [patches, width]."""
    if not isinstance(kwargs.get("cu_seqlens"), Mask):
        return call.stock(*args, **kwargs)
    block, (hidden,), backend = call.module, args, call.settings.backend
    norm = block.norm1
    normed = layer_norm(hidden, norm.weight, norm.bias, norm.eps) if is_plain(norm, "LayerNorm") else norm(hidden)
    attended, norm = block.attn(normed, **kwargs), block.norm2
    if is_plain(norm, "LayerNorm"):
        hidden, normed = add_layer_norm(hidden, attended, norm.weight, norm.bias, norm.eps, backend)
    else:
        hidden = hidden + attended
        normed = norm(hidden)
    return hidden + _mlp(block.mlp, normed, backend)


def _mlp(mlp: "Qwen3VLVisionMLP", hidden: Tensor, backend: str) -> Tensor:
    if is_plain(mlp, "VisionMLP") and is_plain(mlp.act_fn, "GELUTanh"):
        return mlp.linear_fc2(gelu(mlp.linear_fc1(hidden), backend))
    return mlp(hidden)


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

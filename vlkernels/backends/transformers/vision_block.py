"""The tower's patch embedding and blocks, on the fused kernels and the tower's own linear layers."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from vlkernels.backends.transformers.overrides import is_plain, overridden
from vlkernels.backends.transformers.replacement import Replacement
from vlkernels.layout.mask import Mask
from vlkernels.ops.add_layer_norm import add_layer_norm
from vlkernels.ops.attention import attention
from vlkernels.ops.gelu import gelu
from vlkernels.ops.rotary import rotate_qkv


def patch_embed_forward(call: Replacement, hidden_states: Tensor) -> Tensor:
    """A convolution whose stride is its kernel is a matrix product on the same weight."""
    conv = call.module.proj
    if not is_plain(conv, "Conv3d") or overridden([call.module]):
        return call.stock(hidden_states)
    weight = conv.weight.flatten(1)
    return linear(hidden_states.reshape(-1, weight.shape[1]).to(weight.dtype), weight, conv.bias)


def block_forward(call: Replacement, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(kwargs.get("cu_seqlens"), Mask):
        return call.stock(*args, **kwargs)
    block, (hidden,), backend = call.module, args, call.settings.backend
    attended, norm = block.attn(block.norm1(hidden), **kwargs), block.norm2
    if is_plain(norm, "LayerNorm"):
        hidden, normed = add_layer_norm(hidden, attended, norm.weight, norm.bias, norm.eps, backend)
    else:
        hidden = hidden + attended
        normed = norm(hidden)
    return hidden + _mlp(block.mlp, normed, backend)


def _mlp(mlp: Any, hidden: Tensor, backend: str) -> Tensor:
    if is_plain(mlp, "VisionMLP") and is_plain(mlp.act_fn, "GELUTanh"):
        return mlp.linear_fc2(gelu(mlp.linear_fc1(hidden), backend))
    return mlp(hidden)


def attention_forward(call: Replacement, *args: Any, **kwargs: Any) -> Tensor:
    mask = kwargs.get("cu_seqlens")
    if not isinstance(mask, Mask):
        return call.stock(*args, **kwargs)
    module, backend = call.module, call.settings.backend
    qkv = module.qkv(*args).unflatten(1, (3, -1, module.head_dim))
    cos, sin = kwargs["position_embeddings"]
    return module.proj(attention(*rotate_qkv(qkv, cos, sin, backend), mask, module.scaling, backend).flatten(1))

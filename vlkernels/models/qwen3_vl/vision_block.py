"""A block of the tower, on the fused kernels and the tower's own linear layers."""

from typing import TYPE_CHECKING

from torch import Tensor

from vlkernels.frameworks.transformers_overrides import is_plain
from vlkernels.layout.mask import Mask
from vlkernels.ops.add_layer_norm import add_layer_norm, layer_norm
from vlkernels.ops.gelu import gelu
from vlkernels.runtime.settings import ReplacedForward

if TYPE_CHECKING:
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionMLP


def block_forward(call: ReplacedForward, *args: Tensor, **kwargs: object) -> Tensor:
    """Run one block on [patches, width], if its `cu_seqlens` is a `Mask`."""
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

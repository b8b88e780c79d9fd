"""A block of the tower on the fused kernels. Its norms are RMSNorms, and its MLP is a SwiGLU."""

from typing import TYPE_CHECKING

from torch import Tensor

from vlkernels.frameworks.transformers_overrides import is_plain
from vlkernels.layout.mask import Mask
from vlkernels.ops.choice import uses_kernel
from vlkernels.ops.rms_norm import add_rms_norm, rms_norm
from vlkernels.ops.swiglu import swiglu
from vlkernels.runtime.settings import ReplacedForward

if TYPE_CHECKING:
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLMLP, Qwen2_5_VLRMSNorm


def block_forward(call: ReplacedForward, *args: Tensor, **kwargs: object) -> Tensor:
    """Run one block on [patches, width], if its `cu_seqlens` is a `Mask`."""
    if not isinstance(kwargs.get("cu_seqlens"), Mask):
        return call.stock(*args, **kwargs)
    block, (hidden,), backend = call.module, args, call.settings.backend
    first, second = block.norm1, block.norm2
    is_fused = _fuses(first, hidden, backend)
    normed = rms_norm(hidden, first.weight, first.variance_epsilon, backend) if is_fused else first(hidden)
    attended = block.attn(normed, **kwargs)
    if attended.dtype.itemsize <= hidden.dtype.itemsize and _fuses(second, hidden, backend):
        hidden, normed = add_rms_norm(hidden, attended, second.weight, second.variance_epsilon, backend)
    else:
        hidden = hidden + attended
        normed = second(hidden)
    return hidden + _mlp(block.mlp, normed, backend)


def _fuses(norm: "Qwen2_5_VLRMSNorm", hidden: Tensor, backend: str) -> bool:
    """Tell whether the kernel may stand in. A weight that is wider than its input, as under autocast, widens it."""
    is_stock = is_plain(norm, "RMSNorm") and hasattr(norm, "variance_epsilon")
    return is_stock and norm.weight.dtype.itemsize <= hidden.dtype.itemsize and uses_kernel("rms_norm", backend, hidden)


def _mlp(mlp: "Qwen2_5_VLMLP", hidden: Tensor, backend: str) -> Tensor:
    if is_plain(mlp, "VLMLP") and is_plain(mlp.act_fn, ("SiLU", "SiLUActivation")):
        return mlp.down_proj(swiglu(mlp.gate_proj(hidden), mlp.up_proj(hidden), backend))
    return mlp(hidden)

"""The decoder's linear layers, norms and MLP on the fused ops, wherever that skips no code of the user's.

Hidden states are [1, tokens, width] here, as the stock modules take them.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from vlkernels.backends.transformers.wrappers import autocast_dtype
from vlkernels.frameworks.transformers_overrides import is_plain, is_unmodified
from vlkernels.models import FAMILIES
from vlkernels.ops import lora
from vlkernels.ops.choice import uses_kernel
from vlkernels.ops.rms_norm import add_rms_norm, rms_norm
from vlkernels.ops.rotary import naive, norm_rotate, rotate
from vlkernels.ops.swiglu import swiglu

if TYPE_CHECKING:
    from peft.tuners.lora import Linear as LoraLinear

_ZERO_CENTERED_NORMS = {name for family in FAMILIES for name in family.zero_centered_norms}


def project(x: Tensor, modules: Sequence[nn.Module], backend: str, unread: bool = False) -> list[Tensor]:
    """Apply each linear module to `x`. `unread` is as in `lora.project`."""
    if _may_fuse(backend) and (unread or any(type(module) is not nn.Linear for module in modules)):
        found = [projection for module in modules if (projection := _projection_of(module, x))]
        if len(found) == len(modules):
            return [y[None] for y in lora.project(x.squeeze(0), found, _cast_of(x) or x.dtype, unread)]
        if found:
            return [project(x, [module], backend, unread)[0] for module in modules]
    return [module(x) for module in modules]


def is_fused_linear(module: "nn.Module | LoraLinear") -> bool:
    """Tell whether it is a plain linear layer, or PEFT's LoRA on one with no dropout, variant or second adapter."""
    is_lora = (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")
    return _is_plain_lora(module) if is_lora else _is_plain_linear(module)


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and is_unmodified(module)


def _is_plain_lora(module: "LoraLinear") -> bool:
    names = _active_adapters(module)
    if module.merged or len(names) > 1 or not is_unmodified(module) or not _is_plain_linear(module.base_layer):
        return False
    if not names:
        return True
    (name,) = names
    down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    drops_nothing = is_plain(dropout, "Identity") or (is_plain(dropout, "Dropout") and not dropout.training)
    is_standard = name not in module.lora_variant and isinstance(module.scaling[name], int | float)
    return drops_nothing and is_standard and _is_plain_linear(down) and _is_plain_linear(up) and up.bias is None


def _projection_of(module: "LoraLinear", x: Tensor) -> lora.Projection | None:
    """Return the weights of a linear or LoRA module, or None if it must be called itself."""
    if not is_fused_linear(module):
        return None
    base = module if type(module) is nn.Linear else module.base_layer
    found = lora.Projection(base.weight, base.bias)
    for name in _active_adapters(module) if base is not module else ():
        down, up = module.lora_A[name].weight, module.lora_B[name].weight
        found = found._replace(down=down, up=up, scale=module.scaling[name])
    if any(type(weight) is not nn.Parameter for weight in found[:4] if weight is not None):  # quantised, or sharded
        return None
    # A gradient that PEFT sums in fp32 could overflow in fp16.
    may_overflow = x.dtype == torch.float16 and found.down is not None and found.down.dtype != x.dtype
    return found if _cast_of(x) or (base.weight.dtype == x.dtype and not may_overflow) else None


def _active_adapters(module: "LoraLinear") -> list[str]:
    return [] if module.disable_adapters else [name for name in module.active_adapters if name in module.lora_A]


def is_fused_mlp(mlp: Any, backend: str) -> bool:
    return _may_fuse(backend) and is_plain(mlp, "MLP") and is_plain(mlp.act_fn, ("SiLU", "SiLUActivation"))


def feed_forward(mlp: Any, x: Tensor, backend: str, unread: bool = False) -> Tensor:
    if not is_fused_mlp(mlp, backend):
        return mlp(x)
    gate, up = project(x, [mlp.gate_proj, mlp.up_proj], backend)
    return project(swiglu(gate.squeeze(0), up.squeeze(0), backend)[None], [mlp.down_proj], backend, unread)[0]


def is_fused_norm(norm: nn.Module) -> bool:
    return (hasattr(norm, "variance_epsilon") or _is_zero_centered(norm)) and is_plain(norm, "RMSNorm")


def normed(norm: nn.Module, hidden: Tensor, backend: str) -> Tensor:
    if (scale := _norm_scale(norm, hidden, backend)) is None:
        return norm(hidden)
    return rms_norm(hidden.squeeze(0), *scale, backend)[None]


def add_normed(norm: nn.Module, hidden: Tensor, update: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Return `hidden + update`, and its norm."""
    if update.dtype.itemsize > hidden.dtype.itemsize or (scale := _norm_scale(norm, hidden, backend)) is None:
        hidden = hidden + update
        return hidden, norm(hidden)
    total, result = add_rms_norm(hidden.squeeze(0), update.squeeze(0), *scale, backend)
    return total[None], result[None]


def norm_and_rotate(x: Tensor, norm: Any, cos: Tensor, sin: Tensor, backend: str) -> Tensor:
    """Apply the norm, if any, and then RoPE to [tokens, heads, dim]. The tables are [tokens, dim] or narrower."""
    if norm is None:
        return rotate(x, cos, sin, backend)
    if not is_fused_norm(norm):
        return naive.rotate(norm(x), cos, sin)
    if _is_zero_centered(norm):
        return norm_rotate(x, norm.weight, norm.eps, cos, sin, backend, zero_centered=True)
    return norm_rotate(x, norm.weight, norm.variance_epsilon, cos, sin, backend)


def _norm_scale(norm: Any, hidden: Tensor, backend: str) -> tuple[Tensor, float] | None:
    """Return the norm's weight and epsilon for the kernel, or None if the module must be called itself."""
    if not (_may_fuse(backend) and is_fused_norm(norm) and uses_kernel("rms_norm", backend, hidden)):
        return None
    if _is_zero_centered(norm):
        return 1 + norm.weight.float(), norm.eps
    return (norm.weight, norm.variance_epsilon) if norm.weight.dtype.itemsize <= hidden.dtype.itemsize else None


def _is_zero_centered(norm: nn.Module) -> bool:
    return type(norm).__name__ in _ZERO_CENTERED_NORMS


def _may_fuse(backend: str) -> bool:
    return backend != "torch" and not torch.compiler.is_compiling()  # the compiler fuses the stock code itself


def _cast_of(x: Tensor) -> torch.dtype | None:
    """Return the dtype that autocast would give a product with `x`, if any."""
    return None if x.dtype == torch.float64 else autocast_dtype(x.device)

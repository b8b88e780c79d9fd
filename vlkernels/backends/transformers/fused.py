"""The decoder's linear layers, norms and MLP on the fused ops, wherever no code of the host's would be skipped."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vlkernels.backends.transformers.overrides import is_plain, is_unmodified
from vlkernels.ops import lora
from vlkernels.ops.choice import uses_kernel
from vlkernels.ops.rms_norm import add_rms_norm, rms_norm
from vlkernels.ops.swiglu import swiglu

_OFFSET_NORMS = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")  # they scale by 1 + weight


def project(x: Tensor, modules: Sequence[Any], backend: str, unread: bool = False) -> list[Tensor]:
    """Each linear module's output for [1, tokens, in]. `unread` is as in `lora.project`."""
    if _fuses(backend) and (unread or any(type(module) is not nn.Linear for module in modules)):
        found = [projection for module in modules if (projection := _projection_of(module, x))]
        if len(found) == len(modules):
            dtype = torch.get_autocast_dtype(x.device.type) if _is_autocast(x) else x.dtype
            return [y[None] for y in lora.project(x.squeeze(0), found, dtype, unread)]
        if found:
            return [project(x, [module], backend, unread)[0] for module in modules]
    return [module(x) for module in modules]


def is_fused_linear(module: Any) -> bool:
    """A plain linear layer, or PEFT's LoRA on one with no dropout, variant or second adapter."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return _is_linear(module)
    names = _adapters(module)
    if module.merged or len(names) > 1 or not is_unmodified(module) or not _is_linear(module.base_layer):
        return False
    for name in names:
        down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
        idle = is_plain(dropout, "Identity") or (is_plain(dropout, "Dropout") and not dropout.training)
        plain = name not in module.lora_variant and isinstance(module.scaling[name], int | float)
        return idle and plain and _is_linear(down) and _is_linear(up) and up.bias is None
    return True


def _projection_of(module: Any, x: Tensor) -> lora.Projection | None:
    if not is_fused_linear(module):
        return None
    base = module if type(module) is nn.Linear else module.base_layer
    found = lora.Projection(base.weight, base.bias)
    for name in _adapters(module) if base is not module else ():
        found = found._replace(
            down=module.lora_A[name].weight, up=module.lora_B[name].weight, scale=module.scaling[name]
        )
    if any(type(weight) is not nn.Parameter for weight in found[:4] if weight is not None):  # quantised, or sharded
        return None
    # A gradient that PEFT sums in fp32 could overflow in fp16.
    narrows = x.dtype == torch.float16 and found.down is not None and found.down.dtype != x.dtype
    return found if _is_autocast(x) or (base.weight.dtype == x.dtype and not narrows) else None


def _adapters(module: Any) -> list[str]:
    return [] if module.disable_adapters else [name for name in module.active_adapters if name in module.lora_A]


def normed(norm: Any, hidden: Tensor, backend: str) -> Tensor:
    if (scale := _norm_scale(norm, hidden, backend)) is None:
        return norm(hidden)
    return rms_norm(hidden.squeeze(0), *scale, backend)[None]


def add_normed(norm: Any, hidden: Tensor, update: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """The sum, and its norm."""
    if update.dtype.itemsize > hidden.dtype.itemsize or (scale := _norm_scale(norm, hidden, backend)) is None:
        hidden = hidden + update
        return hidden, norm(hidden)
    total, result = add_rms_norm(hidden.squeeze(0), update.squeeze(0), *scale, backend)
    return total[None], result[None]


def is_fused_mlp(mlp: Any, backend: str) -> bool:
    return _fuses(backend) and is_plain(mlp, "MLP") and is_plain(mlp.act_fn, ("SiLU", "SiLUActivation"))


def feed_forward(mlp: Any, x: Tensor, backend: str, unread: bool = False) -> Tensor:
    if not is_fused_mlp(mlp, backend):
        return mlp(x)
    gate, up = project(x, [mlp.gate_proj, mlp.up_proj], backend)
    return project(swiglu(gate.squeeze(0), up.squeeze(0), backend)[None], [mlp.down_proj], backend, unread)[0]


def is_fused_norm(norm: Any) -> bool:
    known = hasattr(norm, "variance_epsilon") or type(norm).__name__ in _OFFSET_NORMS
    return known and is_plain(norm, "RMSNorm")


def _norm_scale(norm: Any, hidden: Tensor, backend: str) -> tuple[Tensor, float] | None:
    if not (_fuses(backend) and is_fused_norm(norm) and uses_kernel("rms_norm", backend, hidden)):
        return None
    if hasattr(norm, "variance_epsilon"):
        return (norm.weight, norm.variance_epsilon) if norm.weight.dtype.itemsize <= hidden.dtype.itemsize else None
    return 1 + norm.weight.float(), norm.eps


def _fuses(backend: str) -> bool:
    return backend != "torch" and not torch.compiler.is_compiling()  # the compiler fuses the host's code itself


def _is_linear(module: Any) -> bool:
    return type(module) is nn.Linear and is_unmodified(module)


def _is_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    return (
        tensor.dtype != torch.float64 and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    )

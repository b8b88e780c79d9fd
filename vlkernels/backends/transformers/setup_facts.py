"""What the models of a context-parallel group must have in common, or their messages would not match."""

from typing import Any

import torch
from accelerate import state as accelerate  # type: ignore[import-untyped]
from torch import nn
from torch.distributed.fsdp import FSDPModule

from vlkernels.backends.transformers.parts import Parts
from vlkernels.backends.transformers.wrappers import compute_device


def setup_facts(model: nn.Module, parts: Parts) -> dict[str, Any]:
    """For `agree`. Without gradients, checkpointing and what is trained may differ."""
    decoder, training = parts.decoder, torch.is_grad_enabled()
    parameters = list(model.parameters())
    return {
        "gradient modes": "on" if training else "off",
        "precision": _precision(model, decoder),
        "models or adapters": ([tuple(p.shape) for p in parameters], _adapters(model)),
        "precision of some weights": [p.dtype for p in parameters],
        "checkpointing": training and ([_checkpointing(layer) for layer in parts.layers], _wrapped(decoder)),
        "trained parameters": training
        and ([p.requires_grad for p in parameters], _inputs_need_gradients(parts.embedding)),
    }


def _precision(model: nn.Module, decoder: Any) -> str:
    device = compute_device(decoder).type
    words = [f"weights in {next(decoder.parameters()).dtype}"]
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        words.append(f"autocast to {torch.get_autocast_dtype(device)}")
    # These two take effect only inside the model's forward, and a call is planned before that.
    policies = {m._get_fsdp_state()._mp_policy.param_dtype for m in model.modules() if isinstance(m, FSDPModule)}
    words += sorted(f"FSDP in {dtype}" for dtype in policies if dtype is not None)
    if accelerate.is_initialized() and (mixed := accelerate.AcceleratorState().mixed_precision) != "no":
        words.append(f"Accelerate in {mixed}")
    return ", ".join(words)


def _adapters(model: nn.Module) -> list[list[str]]:
    layers: list[Any] = [module for module in model.modules() if hasattr(type(module), "adapter_layer_names")]
    return [[] if layer.disable_adapters else list(layer.active_adapters) for layer in layers]


def _checkpointing(layer: Any) -> tuple[Any, ...]:
    """The layer's own."""
    own = layer.training and getattr(layer, "gradient_checkpointing", False)
    reentrant = own and getattr(layer._gradient_checkpointing_func, "keywords", {}).get("use_reentrant")
    return own, bool(reentrant)


def _wrapped(decoder: nn.Module) -> list[str]:
    """Where PyTorch's checkpoint wrapper stands around a layer or its parts."""
    return [name for name, _ in decoder.named_modules() if name.endswith("_wrapped_module")]


def _inputs_need_gradients(embedding: nn.Module) -> bool:
    """Through `enable_input_require_grads`, which takes backward through layers that train nothing."""
    hooks = [getattr(hook, "__name__", "") for hook in embedding._forward_hooks.values()]
    return any(p.requires_grad for p in embedding.parameters()) or any("require_grad" in name for name in hooks)

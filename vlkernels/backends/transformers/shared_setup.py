"""What the models of a context-parallel group must have in common, or their messages would not match."""

from typing import Any

import torch
from accelerate import state as accelerate
from torch import nn
from transformers import GradientCheckpointingLayer

from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.wrappers import autocast_dtype, compute_device, fsdp_dtypes
from vlkernels.runtime.recompute import is_reentrant


def setup_to_match(model: nn.Module, parts: Parts) -> dict[str, object]:
    """Describe the model for `check_ranks`. Without gradients, checkpointing and what is trained may differ."""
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


def _precision(model: nn.Module, decoder: nn.Module) -> str:
    words = [f"weights in {next(decoder.parameters()).dtype}"]
    if cast := autocast_dtype(compute_device(decoder)):
        words.append(f"autocast to {cast}")
    # These two take effect only inside the model's forward, and a call is planned before that.
    words += sorted(f"FSDP in {dtype}" for dtype in fsdp_dtypes(model))
    if accelerate.is_initialized() and (mixed := accelerate.AcceleratorState().mixed_precision) != "no":
        words.append(f"Accelerate in {mixed}")
    return ", ".join(words)


def _adapters(model: nn.Module) -> list[list[str]]:
    layers: list[Any] = [module for module in model.modules() if hasattr(type(module), "adapter_layer_names")]
    return [[] if layer.disable_adapters else list(layer.active_adapters) for layer in layers]


def _checkpointing(layer: GradientCheckpointingLayer) -> tuple[bool, bool]:
    """Tell whether the layer's own checkpointing is on, and whether it is reentrant."""
    is_on = layer.training and getattr(layer, "gradient_checkpointing", False)
    return is_on, is_on and is_reentrant(layer._gradient_checkpointing_func)


def _wrapped(decoder: nn.Module) -> list[str]:
    """List where PyTorch's checkpoint wrapper stands around a layer or its parts."""
    return [name for name, _ in decoder.named_modules() if name.endswith("_wrapped_module")]


def _inputs_need_gradients(embedding: nn.Module) -> bool:
    """Tell whether backward reaches the embeddings, as it also does after `enable_input_require_grads`."""
    hooks = [getattr(hook, "__name__", "") for hook in embedding._forward_hooks.values()]
    return any(p.requires_grad for p in embedding.parameters()) or any("require_grad" in name for name in hooks)

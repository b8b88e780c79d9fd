"""The bytes that a layer's adapters add where they run on PEFT's own code, in fp32."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from vlkernels.memory.footprint import LayerSizes

_FP32 = 4


class AdapterBytes(NamedTuple):
    saved: int  # for each token
    temporaries: int  # for each token
    weights: int  # tensors of the base weight's size, which it builds and saves


def unfused_adapters(part: nn.Module, is_fused: Callable[[nn.Module], bool] = lambda _: False) -> list[AdapterBytes]:
    """Size each adapter inside `part` that is not fused. Any method but plain LoRA is taken to cost what DoRA does."""
    found = []
    module: Any
    for module in part.modules():
        if hasattr(type(module), "get_param"):  # LoRA on a bare parameter, such as the experts'
            found.append(AdapterBytes(0, 0, 2 * _FP32 * module.get_param().numel()))
        elif hasattr(module, "base_layer") and getattr(module, "out_features", None) and not is_fused(module):
            inputs, outputs, count = module.in_features, module.out_features, max(1, len(module.active_adapters))
            has_dropout = any(isinstance(inner, nn.Dropout) and inner.training for inner in module.modules())
            is_like_dora = not hasattr(module, "lora_A") or bool(module.lora_variant)
            saved = _FP32 * count * (inputs * (1 + has_dropout) + is_like_dora * 2 * outputs)
            weights = is_like_dora * 2 * _FP32 * inputs * outputs
            found.append(AdapterBytes(saved, 3 * _FP32 * max(inputs, outputs), weights))
    return found


def with_adapters(
    sizes: LayerSizes, layer: nn.Module, dtype: torch.dtype, mixer: Sequence[AdapterBytes], mlp: Sequence[AdapterBytes]
) -> LayerSizes:
    """Add the adapters of a layer's two halves, and the casts of its weights, to its sizes."""
    casts = 2 * sum(p.numel() for p in layer.parameters() if dtype == torch.float32 or p.requires_grad)
    return replace(
        sizes,
        mixer_adapters=sum(adapter.saved for adapter in mixer),
        mlp_adapters=sum(adapter.saved for adapter in mlp),
        widest_adapter=max((adapter.temporaries for adapter in (*mixer, *mlp)), default=0),
        weight_casts=casts + sum(adapter.weights for adapter in (*mixer, *mlp)),
    )

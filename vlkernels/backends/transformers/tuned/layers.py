"""The kinds of decoder layer that the tuned families have, and the sizes of what each saves for backward."""

from typing import Any

import torch
from transformers import GradientCheckpointingLayer as Layer
from transformers import PreTrainedConfig

from vlkernels.backends.transformers.adapter_sizes import unfused_adapters, with_adapters
from vlkernels.backends.transformers.tuned.fused import is_fused_linear, is_fused_mlp
from vlkernels.memory.footprint import RECURRENT_VALUES, LayerSizes
from vlkernels.packing.architecture import Architecture


def is_recurrent(layer: Layer) -> bool:
    return hasattr(layer, "linear_attn")


def is_sparse(layer: Layer) -> bool:
    """Tell whether the layer's MLP is a mixture of experts. Such a model may have dense layers too."""
    return hasattr(layer.mlp, "gate")


def mixer_of(layer: Layer) -> Any:
    """Return the module through which a layer's tokens see one another."""
    return layer.linear_attn if is_recurrent(layer) else layer.self_attn


def layer_sizes(
    layer: Layer,
    config: PreTrainedConfig,
    architecture: Architecture,
    dtype: torch.dtype,
    backend: str,
    has_kernels: bool,
) -> LayerSizes:
    mixer, experts = mixer_of(layer), 0
    if is_sparse(layer):
        experts = architecture.experts_per_token
        inner = experts * config.moe_intermediate_size + getattr(config, "shared_expert_intermediate_size", 0)
    else:
        inner = config.intermediate_size
    if is_recurrent(layer):
        queries = keys = 0
        other = RECURRENT_VALUES[has_kernels] * (mixer.conv_dim + mixer.value_dim)
    else:
        queries, keys = architecture.heads * mixer.head_dim, architecture.kv_heads * mixer.head_dim
        other = 3 * queries if architecture.has_output_gate else 0
    fuses_mlp = is_fused_mlp(layer.mlp, backend)
    sizes = LayerSizes(config.hidden_size, queries, keys, inner, fuses_mlp and has_kernels, experts, other)
    mixer_adapters = unfused_adapters(mixer, lambda module: backend != "torch" and is_fused_linear(module))
    mlp_adapters = unfused_adapters(layer.mlp, lambda module: fuses_mlp and is_fused_linear(module))
    return with_adapters(sizes, layer, dtype, mixer_adapters, mlp_adapters)

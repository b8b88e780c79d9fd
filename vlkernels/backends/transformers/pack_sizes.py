"""The sizes of a pack on a Transformers model, and what it keeps for backward within its budget."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from threading import RLock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from vlkernels.backends.transformers.fused import is_fused_linear, is_fused_mlp, is_fused_norm
from vlkernels.backends.transformers.generic.parts import GenericParts
from vlkernels.backends.transformers.parts import Parts, find_lm, parts_of
from vlkernels.backends.transformers.replacement import PatchSettings, settings_of
from vlkernels.backends.transformers.wrappers import compute_device, gathers_per_call
from vlkernels.memory.footprint import RECURRENT_VALUES, LayerSizes, Setup, Sizing, gathered_bytes, tower_bytes
from vlkernels.ops.choice import uses_kernel
from vlkernels.runtime.checkpoint_policy import Budget, Retention, may_choose
from vlkernels.runtime.job import Job
from vlkernels.runtime.recompute import NON_REENTRANT
from vlkernels.runtime.tower import is_trained

_FP32 = 4
_SWITCHES = ("gradient_checkpointing", "_gradient_checkpointing_func", "training")
_SLEEP_MODES = ("vllm.device_allocator.cumem", "torch_memory_saver")  # of vLLM and of SGLang

_switch_locks: WeakKeyDictionary[nn.Module, RLock] = WeakKeyDictionary()


def retention_for(job: Job, model: nn.Module, parts: Parts, settings: PatchSettings) -> Retention:
    if not may_choose() or (budget := _budget(parts, settings)) is None:
        return Retention()
    request, scored = job.request, job.request.targets is not None
    sizing = _sizing(model, parts, settings, request.router_logits)
    sizes = sizing.of(len(job.shard.rows), job.selection.count + request.rows.size * (not scored), scored)
    # What a generic tower keeps for its own backward pass is not known, so the decoder leaves it all the room it can.
    has_unknown = isinstance(parts, GenericParts) and parts.tower is not None and is_trained(parts.tower)
    start = len(sizes.layers) if parts.checkpoint_wrappers or has_unknown else 0
    return Retention(sizes, budget.level_for(sizes, settings.offload, start), settings.offload)


def max_tokens(model: nn.Module) -> int | None:
    """The most tokens of a pack within this rank's activation budget, or None for any."""
    lm = find_lm(model)
    parts, settings = parts_of(lm), settings_of(lm) or PatchSettings()
    if (budget := _budget(parts, settings)) is None:
        return None
    sizing = _sizing(lm, parts, settings, router_logits=False)
    return settings.cp_size * budget.most_tokens(lambda tokens: sizing.of(tokens, tokens))


@contextmanager
def checkpointing(layer: Any, on: bool, hidden: Tensor) -> Iterator[None]:
    """For one call. Transformers checkpoints a layer only in training; its parts keep their own mode."""
    if not on and not (layer.gradient_checkpointing and layer.training):
        yield
        return
    with _switch_locks.setdefault(layer, RLock()), _switched(layer, on, hidden):  # two threads may share the model
        yield


@contextmanager
def _switched(layer: Any, on: bool, hidden: Tensor) -> Iterator[None]:
    before = {name: vars(layer)[name] for name in _SWITCHES if name in vars(layer)}
    own = before.get("_gradient_checkpointing_func") if layer.gradient_checkpointing and layer.training else None
    # A reentrant checkpoint runs more again, and gives no gradient at all if its input needs none.
    if own is None or getattr(own, "keywords", {}).get("use_reentrant") or not hidden.requires_grad:
        own = NON_REENTRANT
    vars(layer).update(zip(_SWITCHES, (on, own, layer.training or on), strict=True))
    try:
        yield
    finally:
        for name in _SWITCHES:
            del vars(layer)[name]
        vars(layer).update(before)


def free_cache_after_backward(hidden: Tensor) -> None:
    """An engine that sleeps in this process has lent its memory, and cannot wake while PyTorch's cache holds that."""
    if hidden.is_cuda and hidden.requires_grad and any(name in sys.modules for name in _SLEEP_MODES):
        hidden.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(torch.cuda.empty_cache))


def _budget(parts: Parts, settings: PatchSettings) -> Budget | None:
    return Budget.of(settings.activation_budget, next(parts.decoder.parameters()), compute_device(parts.decoder))


def _sizing(model: nn.Module, parts: Parts, settings: PatchSettings, router_logits: bool) -> Sizing:
    config, backend, layers = parts.config, settings.backend, parts.layers
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    policy = next(filter(None, (unit._get_fsdp_state()._mp_policy.param_dtype for unit in units)), None)
    dtype = policy or next(parts.decoder.parameters()).dtype
    device = compute_device(parts.decoder)
    kernels = uses_kernel("rms_norm", backend, torch.empty(0, dtype=dtype, device=device))
    autocast = dtype == torch.float32 and _is_autocast_on(device)
    element = torch.get_autocast_dtype(device.type).itemsize if autocast else dtype.itemsize
    setup = Setup(element, False, False, settings.cp_size, 1, max(1, parts.checkpoint_wrappers), autocast)
    cached_casts, head_casts = _autocast_bytes(model, parts, element) if autocast else (0, 0)
    # Autocast empties its cache before backward allocates the gradients.
    fixed: float = max(_gradient_bytes(model), cached_casts) + bool(units) * _gathered_bytes(parts, dtype.itemsize)
    if isinstance(parts, GenericParts):
        sizes = [_generic_layer_sizes(layer, parts, dtype) for layer in layers]
        levels = 2 * settings.cp_size * (parts.tower is not None)  # each rank has all the features
        return Sizing(sizes, setup, fixed, levels, config.vocab_size, fused_head=False, head_casts=head_casts)
    last = layers[-1]
    tiled = settings.tile_mlp and not router_logits and not gathers_per_call(last.mlp)
    setup = replace(setup, fused=kernels and is_fused_norm(last.input_layernorm), tiled=tiled)
    sizes = [_layer_sizes(layer, config, dtype, backend, kernels) for layer in layers]
    levels = 0
    if (tower := parts.tower) is not None:
        vision, trained = parts.base.config.vision_config, is_trained(tower)
        levels = (1 + len(getattr(vision, "deepstack_visual_indexes", ()))) * (1 + trained)
        widths = vision.hidden_size, vision.intermediate_size, vision.depth
        fixed += tower_bytes(*widths, settings.vision_chunk, dtype.itemsize, trained)
    return Sizing(sizes, setup, fixed, levels, config.vocab_size, kernels, head_casts)


def _layer_sizes(layer: Any, config: Any, dtype: torch.dtype, backend: str, kernels: bool) -> LayerSizes:
    sparse, recurrent = hasattr(layer.mlp, "gate"), hasattr(layer, "linear_attn")
    mixer, experts = layer.linear_attn if recurrent else layer.self_attn, config.num_experts_per_tok if sparse else 0
    inner = experts * config.moe_intermediate_size if sparse else config.intermediate_size
    inner += sparse * getattr(config, "shared_expert_intermediate_size", 0)
    queries = keys = 0
    if recurrent:
        other = RECURRENT_VALUES[kernels] * (mixer.conv_dim + mixer.value_dim)
    else:
        queries, keys = config.num_attention_heads * mixer.head_dim, config.num_key_value_heads * mixer.head_dim
        other = 3 * (_inner(mixer.q_proj).out_features - queries)
    fused_mlp = is_fused_mlp(layer.mlp, backend)
    slow = [list(_slow_adapters(mixer, backend != "torch")), list(_slow_adapters(layer.mlp, fused_mlp))]
    sizes = LayerSizes(config.hidden_size, queries, keys, inner, fused_mlp and kernels, experts, other)
    return _with_adapters(sizes, layer, dtype, *slow)


def _generic_layer_sizes(layer: Any, parts: GenericParts, dtype: torch.dtype) -> LayerSizes:
    """From the config's usual names, and on the high side where it has others."""
    config, architecture, width = parts.config, parts.architecture, parts.embedding.weight.shape[-1]
    head_size = parts.findings.head_size if parts.state.findings else max(width // architecture.heads, 256)
    dense, experts = _largest(config, "intermediate_size", "ffn_dim") or 4 * width, architecture.experts_per_token
    inner = max(dense, (1 + experts) * (_largest(config, "moe_intermediate_size") or dense) * bool(experts))
    norms = sum("norm" in type(module).__name__.lower() for module in layer.children())
    other = max(norms - 2, 0) * 4 * width  # as many values as a norm that is not fused saves
    sizes = LayerSizes(
        width, architecture.heads * head_size, architecture.kv_heads * head_size, inner, False, experts, other
    )
    return _with_adapters(sizes, layer, dtype, [], list(_slow_adapters(layer, may_fuse=False)))


def _largest(config: Any, *names: str) -> int:
    """Of the sizes that a config has by these names, once or for each layer."""
    return max(int(np.max(getattr(config, name, None) or 0)) for name in names)


def _with_adapters(
    sizes: LayerSizes, layer: nn.Module, dtype: torch.dtype, mixer: list["_AdapterBytes"], mlp: list["_AdapterBytes"]
) -> LayerSizes:
    casts = 2 * sum(p.numel() for p in layer.parameters() if dtype == torch.float32 or p.requires_grad)
    return replace(
        sizes,
        mixer_adapters=sum(adapter.saved for adapter in mixer),
        mlp_adapters=sum(adapter.saved for adapter in mlp),
        widest_adapter=max((adapter.temporaries for adapter in (*mixer, *mlp)), default=0),
        weight_casts=casts + sum(adapter.weights for adapter in (*mixer, *mlp)),
    )


def _inner(module: Any) -> Any:
    return next(part for part in module.modules() if getattr(part, "out_features", None) is not None)


class _AdapterBytes(NamedTuple):
    saved: int  # for each token
    temporaries: int  # likewise
    weights: int  # of the base's size, which it builds and saves


def _slow_adapters(part: Any, may_fuse: bool) -> Iterator[_AdapterBytes]:
    """Those that run on PEFT's code, in fp32. Any method but plain LoRA is taken to cost what DoRA does."""
    for module in part.modules():
        if hasattr(type(module), "get_param"):  # LoRA on a bare parameter, such as the experts'
            yield _AdapterBytes(0, 0, 2 * _FP32 * module.get_param().numel())
        elif hasattr(module, "base_layer") and getattr(module, "out_features", None) is not None:
            if may_fuse and is_fused_linear(module):
                continue
            inputs, outputs, count = module.in_features, module.out_features, max(1, len(module.active_adapters))
            drops = any(isinstance(inner, nn.Dropout) and inner.training for inner in module.modules())
            is_other = not hasattr(module, "lora_A") or bool(module.lora_variant)
            saved = _FP32 * count * (inputs * (1 + drops) + is_other * 2 * outputs)
            yield _AdapterBytes(saved, 3 * _FP32 * max(inputs, outputs), is_other * 2 * _FP32 * inputs * outputs)


def _gradient_bytes(model: nn.Module) -> int:
    """Of those that backward has yet to allocate. Tiles sum an MLP's beside them, which the layer's casts cover."""
    missing = (p for p in model.parameters() if p.requires_grad and p.grad is None)
    return sum(getattr(p, "_local_tensor", p).nbytes for p in missing)


def _is_autocast_on(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _autocast_bytes(model: nn.Module, parts: Parts, element: int) -> tuple[int, int]:
    """Return the bytes of the casts that autocast caches, and those that the head's cast needs while it runs.

    It caches a cast of every trained weight but the embedding. A trained head's gradient is cast back to fp32.
    """
    table, head = parts.embedding.weight, find_lm(model).get_output_embeddings()
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad and p is not table)
    return element * trained, table.numel() * (element + _FP32 * is_trained(head))


def _gathered_bytes(parts: Parts, element: int) -> int:
    layer = max(sum(p.numel() for p in layer.parameters()) for layer in parts.layers)
    table = parts.config.vocab_size * parts.config.hidden_size
    return gathered_bytes(layer, table, element, is_trained(parts.embedding))

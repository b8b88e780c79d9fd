"""Megatron-Bridge's Qwen3-VL: our attention, and its own tower run in chunks on a share of the frames."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from vlkernels.distributed.agreement import Report, agree
from vlkernels.distributed.communicator import Communicator, gather_rows
from vlkernels.host_data import to_device
from vlkernels.integrations.megatron.attention import CoreAttention, check_config
from vlkernels.integrations.megatron.fusion import unfuse_weight_gradients
from vlkernels.integrations.stacks import BRIDGE
from vlkernels.limits import whole_number
from vlkernels.ops.module_state import ModuleState
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.packing.chunks import Chunk, pairs_of, plan_chunks
from vlkernels.packing.clips import ClipSet, Geometry, read_clips
from vlkernels.packing.placement import place_pairs
from vlkernels.rules import DEFAULT_CHUNK_PATCHES
from vlkernels.runtime.recompute import recomputed
from vlkernels.runtime.tower import TowerWork, grids_of, patch_rows, run_tower

PROVIDERS_MODULE = "megatron.bridge.models.qwen_vl.qwen3_vl_provider"
_TOWER = "megatron.bridge.models.qwen_vl.modelling_qwen3_vl.vision_model.Qwen3VLVisionModel.forward"


def patch_provider(provider: Any, vision_chunk: int | None = None) -> Any:
    """Make the models that a Qwen3-VL provider builds use vlkernels, and return the provider.

    Args:
        provider: a `Qwen3VLModelProvider` or `Qwen3VLMoEModelProvider`. Other providers are left as they are.
        vision_chunk: patches per tower call; 8192 if None.
    """
    classes = _provider_classes()
    if not isinstance(provider, classes):
        raise TypeError(
            f"expected a {' or '.join(kind.__name__ for kind in classes)}, got {type(provider).__name__}; "
            "for other models, set transformer_layer_spec to with_core_attention(spec)"
        )
    _switch_on(classes, [provider], vision_chunk)
    return provider


def patch_all_providers(vision_chunk: int | None) -> None:
    """For hosts that make the provider themselves."""
    classes = _provider_classes()
    _switch_on(classes, list(classes), vision_chunk)


def _provider_classes() -> tuple[Any, ...]:
    names = [f"{PROVIDERS_MODULE}.{name}" for name in ("Qwen3VLModelProvider", "Qwen3VLMoEModelProvider")]
    return tuple(BRIDGE.require(*names, *(f"{name}.provide" for name in names), _TOWER)[: len(names)])


def _switch_on(classes: tuple[Any, ...], holders: list[Any], vision_chunk: int | None) -> None:
    """The switch is a number on the provider, because a provider is also the model's config and is often copied."""
    chunk = DEFAULT_CHUNK_PATCHES if vision_chunk is None else whole_number(vision_chunk, "vision_chunk", least=1)
    BRIDGE.warn_if_untested()
    for kind in classes:
        if not hasattr(kind, "_vlkernels_chunk"):
            kind.provide, kind._vlkernels_chunk = _providing(kind.provide), None
    for holder in holders:
        holder._vlkernels_chunk = chunk


def _providing(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def provide(provider: Any, *args: Any, **kwargs: Any) -> Any:
        if provider._vlkernels_chunk is None:
            return stock(provider, *args, **kwargs)
        check_config(provider)
        if provider.vision_cuda_graph_impl != "none":
            raise ValueError("the chunked tower cannot be captured; set vision_cuda_graph_impl to 'none'")
        provider.vision_dp_when_cp = False  # the frames are dealt below
        model = stock(provider, *args, **kwargs)
        for module in list(model.modules()):
            if hasattr(module, "core_attention"):
                module.core_attention = _core_attention_for(module)
        if model.vision_model is not None:
            _chunk_tower(model, provider._vlkernels_chunk)
        return model

    return provide


def _core_attention_for(layer: Any) -> CoreAttention:
    config, exchange = layer.config, layer.config.cp_comm_type
    return CoreAttention(
        config,
        layer.layer_number,
        layer.attn_mask_type,
        layer.attention_type,
        exchange[layer.layer_number - 1] if isinstance(exchange, list) else exchange,
        config.softmax_scale,
        layer.pg_collection,
    )


def _chunk_tower(model: Any, chunk: int) -> None:
    tower, cp_group = model.vision_model, model.pg_collection.cp
    # Megatron's own recompute is reentrant, and would hand DDP each parameter's gradient once per chunk.
    tower.config.recompute_granularity = None
    unfuse_weight_gradients(tower)
    for layer in tower.decoder.layers:
        layer.self_attention.checkpoint_core_attention = False
        layer.forward = partial(_recomputed_layer, layer)
    for merger in (tower.merger, *tower.decoder.deepstack_merger_list):
        merger.activation_func = torch.nn.functional.gelu  # as in Transformers; Bridge 0.6 has the tanh form
    tower.forward = partial(_encode, tower, Communicator(cp_group) if cp_group.size() > 1 else None, chunk)
    if model.config.sequence_parallel:
        tower.register_forward_hook(_complete_deepstack_gradients)


def _complete_deepstack_gradients(tower: Any, _: Any, output: tuple[Tensor, list[Tensor]]) -> Any:
    """Bridge gives each sequence-parallel rank a slice of these levels, but its tower needs their whole gradient."""
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    features, deepstack = output
    return features, [copy_to_tensor_model_parallel_region(level, tower.tp_group) for level in deepstack]


def _recomputed_layer(layer: Any, hidden_states: Tensor, **kwargs: Any) -> Any:
    return recomputed(partial(type(layer).forward, layer, **kwargs), hidden_states, state=ModuleState(layer))


def _encode(
    tower: Any, peers: Communicator | None, chunk: int, hidden_states: Tensor, grid_thw: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """As the stock tower. Each distinct frame pair is encoded once in the context-parallel group."""
    config, weight = tower.config, tower.pos_embed.weight
    if hasattr(weight, "__fsdp_param__") or isinstance(weight, DTensor):
        raise ValueError(
            "FSDP gathers the tower's weights on every call, and ranks have different numbers of chunks; "
            "use Megatron's DDP with the distributed optimizer"
        )
    width = config.in_channels * config.temporal_patch_size * config.patch_size**2
    geometry = Geometry(config.spatial_merge_size, width)
    clips = read_clips(hidden_states, grid_thw, geometry, "pixel_values", "grid_thw")
    distinct = ClipSet(geometry)
    wanted = [distinct.add(clip) + np.arange(np.prod(clip.grid) // geometry.merge**2) for clip in clips]

    pairs = pairs_of(distinct.clips)
    patches = np.array([pair.patches for pair in pairs], dtype=np.int64)
    rank, ranks = (peers.rank, peers.size) if peers else (0, 1)
    if peers:
        agree(peers, Report({"grids": grid_thw.tolist(), "pixels": [clip.fingerprint for clip in clips]}))
    encoders = place_pairs(patches, config.hidden_size, ranks)
    chunks = plan_chunks([pair for pair, encoder in zip(pairs, encoders, strict=True) if encoder == rank], chunk)

    def encode(pieces: Chunk, _: Tensor) -> list[Tensor]:
        grids = to_device(np.array(grids_of(pieces)), grid_thw.device)
        features, deepstack = type(tower).forward(tower, patch_rows(pieces, weight), grids)
        return [features, *deepstack]

    # A rank without frames runs a spare one, so that its parameters get a gradient and it joins every exchange.
    levels = run_tower(tower, TowerWork(chunks, max(len(chunks), 1)), geometry, encode, weight)

    feature_encoders = np.repeat(encoders, patches // geometry.merge**2)
    gathered_row = np.argsort(np.argsort(feature_encoders, kind="stable"))
    order = RowMap(gathered_row[np.concatenate(wanted)], len(gathered_row), weight.device)
    counts = np.bincount(feature_encoders, minlength=ranks).tolist()
    for index, level in enumerate(levels):
        if hidden_states.requires_grad and torch.is_grad_enabled():
            level.requires_grad_()
        levels[index] = place_rows(gather_rows(level, counts, peers) if peers else level, order, "auto")
    return levels[0], levels[1:]

"""Megatron-Bridge's own tensor-parallel tower, run in chunks on a share of the frames."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from vlkernels.backends.megatron.fusion import unfuse_weight_gradients
from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.layout.transfers import to_device
from vlkernels.ops.module_state import ModuleState
from vlkernels.packing.architecture import geometry_of
from vlkernels.packing.chunks import Chunk, plan_chunks
from vlkernels.packing.clips import ClipSet, read_clips
from vlkernels.runtime.feature_exchange import FeatureExchange
from vlkernels.runtime.recompute import recomputed
from vlkernels.runtime.tower import TowerWork, grids_of, patch_rows, run_tower

if TYPE_CHECKING:
    from megatron.core.transformer import MegatronModule, TransformerLayer


def chunk_tower(model: "MegatronModule", chunk: int) -> None:
    """Replace the forward of the model's tower by one that takes `chunk` patches at a time."""
    tower, cp_group = model.vision_model, model.pg_collection.cp
    # Megatron's own recompute is reentrant, and would hand DDP each parameter's gradient once per chunk.
    tower.config.recompute_granularity = None
    unfuse_weight_gradients(tower)
    for layer in tower.decoder.layers:
        layer.self_attention.checkpoint_core_attention = False
        layer.forward = partial(_recomputed_layer, layer)
    for merger in (tower.merger, *tower.decoder.deepstack_merger_list):
        merger.activation_func = torch.nn.functional.gelu  # as in Transformers; Bridge 0.6 has the tanh form
    cp = Communicator(cp_group) if cp_group.size() > 1 else None
    tower.forward = partial(_forward, tower, cp, chunk, model.config.sequence_parallel)


def _recomputed_layer(layer: "TransformerLayer", hidden_states: Tensor, **kwargs: object) -> Any:
    return recomputed(partial(type(layer).forward, layer, **kwargs), hidden_states, state=ModuleState(layer))


def _forward(
    tower: "MegatronModule",
    cp: Communicator | None,
    chunk: int,
    sequence_parallel: bool,
    *args: Tensor,
    vlk_work: TowerWork | None = None,
    **kwargs: Tensor,
) -> Any:
    """Do as the stock tower or, for a pack's work, return the features and then each DeepStack level's."""
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    def whole_gradients(levels: list[Tensor]) -> list[Tensor]:
        """A sequence-parallel rank uses a slice of these, but its part of the tower needs their whole gradient."""
        return [copy_to_tensor_model_parallel_region(x, tower.tp_group) if sequence_parallel else x for x in levels]

    if vlk_work is not None:
        return whole_gradients(_encode(tower, vlk_work))
    features, *deepstack = _encode_for_all(tower, cp, chunk, *args, **kwargs)
    return features, whole_gradients(deepstack)  # Bridge's scatter of the embeddings gathers the features' gradient


def _encode(tower: "MegatronModule", work: TowerWork) -> list[Tensor]:
    weight = tower.pos_embed.weight
    if hasattr(weight, "__fsdp_param__") or isinstance(weight, DTensor):
        raise ValueError(
            "FSDP gathers the tower's weights on every call, and ranks have different numbers of chunks; "
            "use Megatron's DDP with the distributed optimizer"
        )

    def encode(chunk: Chunk, _: Tensor) -> list[Tensor]:
        grids = to_device(np.array(grids_of(chunk)), weight.device)
        features, deepstack = type(tower).forward(tower, patch_rows(chunk, weight), grids)
        return [features, *deepstack]

    return run_tower(tower, work, geometry_of(tower.config), encode, weight)


def _encode_for_all(
    tower: "MegatronModule", cp: Communicator | None, chunk: int, hidden_states: Tensor, grid_thw: Tensor
) -> list[Tensor]:
    """Give every rank all features, as Bridge's own forward wants. Each distinct frame pair is still encoded once."""
    geometry, device = geometry_of(tower.config), tower.pos_embed.weight.device
    clips, distinct = read_clips(hidden_states, grid_thw, geometry, "pixel_values", "grid_thw"), ClipSet(geometry)
    wanted = np.concatenate([distinct.add(clip) + np.arange(np.prod(clip.grid) // distinct.merge**2) for clip in clips])
    if cp:
        check_ranks(cp, RankReport({"grids": grid_thw.tolist(), "pixels": [clip.fingerprint for clip in clips]}))
    ranks = cp.size if cp else 1
    owners = np.arange(ranks).repeat(len(wanted))
    exchange = FeatureExchange(distinct, np.tile(wanted, ranks), owners, cp, tower.config.hidden_size, device, "auto")
    chunks = plan_chunks(exchange.pairs, chunk)
    # A rank without frames runs a spare one, so that its parameters get a gradient and it joins every exchange.
    levels = _encode(tower, TowerWork(chunks, max(len(chunks), 1)))
    for index in range(len(levels)):  # in place, so that only one level exists twice
        levels[index] = exchange.add_features(None, exchange.deliver(levels[index]))
    return levels

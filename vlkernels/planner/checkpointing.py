"""What a pack keeps for backward: as the trainer's flags say, or as the runtime chooses within a budget."""

from dataclasses import replace
from functools import cache
from math import ceil
from typing import NamedTuple

from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES
from vlkernels.memory import footprint
from vlkernels.memory.checkpoint_levels import IN_TRANSIT, CheckpointedLayers, PackBytes
from vlkernels.memory.footprint import LayerSizes, PackFootprint, RankSetup
from vlkernels.models.sizes import ModelSizes
from vlkernels.planner.layouts import RankLayout, RankWork, shard_count
from vlkernels.planner.run import BF16, FP32, RunSpec
from vlkernels.planner.weights import fsdp2_layer_trained, fsdp2_trained, fsdp2_trained_itemsize


class KeptLayers(NamedTuple):
    """How one pipeline stage checkpoints its layers."""

    choice: CheckpointedLayers
    budget: float | None = None  # in bytes; None where the flags decide
    min_budget: float = 0.0  # the smallest that the pack can meet
    level: int | None = None  # of the policy; also None if the budget is below the smallest


class KeptBytes(NamedTuple):
    """The bytes that one layer can keep."""

    input: float
    attention: float
    uncheckpointed: float
    uncheckpointed_recurrent: float = 0.0


class _MegatronStage(NamedTuple):
    """All that Megatron's sizes depend on. Many layouts have it in common."""

    model: ModelSizes
    adapted: bool
    train_tower: bool
    tp: int
    pp: int
    cp: int
    number: int


def checkpoints_by_flags(run: RunSpec, layout: RankLayout) -> KeptLayers:
    recomputed = run.model.layers // layout.pp * (run.recompute == "full")
    return KeptLayers(CheckpointedLayers(recomputed, recomputed, recomputed * run.offloads_checkpoints))


def checkpoints_within(budget: float, run: RunSpec, layout: RankLayout, work: RankWork, stage: int) -> KeptLayers:
    """Choose as the runtime would for the step's last pack."""
    tokens, loss_tokens = ceil(work.tokens / layout.cp), ceil(work.loss_tokens / layout.cp)
    if run.trainer.on_megatron:
        sizes = _MegatronStage(run.model, bool(run.lora_rank), run.train_tower, layout.tp, layout.pp, layout.cp, stage)
        return _on_megatron(budget, sizes, tokens, loss_tokens)
    sizing = transformers_sizing(run, layout, work.per_step == 1).of(tokens, loss_tokens)
    least = run.model.layers * (run.trainer.fsdp_checkpoints and not layout.ddp)
    checkpoints = chosen_within(budget, sizing, run.offloads_checkpoints, least)
    first_pack = (work.per_step > 1) * _gradient_bytes(run, layout)  # it has yet to allocate those
    return checkpoints._replace(min_budget=checkpoints.min_budget + first_pack)


def chosen_within(budget: float, sizes: PackBytes, offload: bool = False, min_level: int = 0) -> KeptLayers:
    level = sizes.first_level_within(budget, offload, min_level)
    choice = CheckpointedLayers.at(sizes.max_level if level is None else level, len(sizes.layers), offload)
    return KeptLayers(choice, budget, sizes.peak(sizes.max_level), level)


def kept_bytes(model: ModelSizes, choice: CheckpointedLayers, kept: KeptBytes, layers: int) -> float:
    """Sum what the first `layers` of a stage keep for backward."""
    recomputed, without = min(choice.recomputed, layers), min(choice.without_attention, layers)
    attending = model.attending(layers) - model.attending(recomputed)
    return (
        kept.input * (recomputed - min(choice.offloaded, layers))
        + kept.attention * (model.attending(recomputed) - model.attending(without))
        + kept.uncheckpointed * attending
        + kept.uncheckpointed_recurrent * (layers - recomputed - attending)
    )


def fetched_bytes(choice: CheckpointedLayers, kept: KeptBytes, layer: int) -> float:
    """Size the input that comes back from CPU memory during this layer's backward, for the layer before."""
    return (IN_TRANSIT - 1) * kept.input * (0 < layer <= choice.offloaded)


def unfused_adapter_bytes(run: RunSpec) -> tuple[int, int]:
    """Size a token's fp32 inputs that PEFT saves in a generic model: in a layer's attention, and in its MLP."""
    model = run.model
    if not (run.lora_rank and model.is_generic):
        return 0, 0
    return FP32 * (3 * model.width + model.q_width), FP32 * (2 * model.width + model.mlp_width) * (not model.experts)


def transformers_sizing(run: RunSpec, layout: RankLayout, allocates_gradients: bool = True) -> PackFootprint:
    """Describe the model as the runtime does for its budget."""
    model, tower = run.model, run.model.tower

    def sizes(attends: bool, queries: int, keys: int, other: int) -> LayerSizes:
        copies, casts = bool(model.experts) * model.experts_per_token, BF16 * fsdp2_layer_trained(run, attends)
        inner, is_fused, adapters = model.active_mlp_width, run.fused and not model.experts, unfused_adapter_bytes(run)
        widest = any(adapters) * 3 * FP32 * max(model.width, inner)
        return LayerSizes(model.width, queries, keys, inner, is_fused, copies, other, *adapters, widest, casts)

    attention = sizes(True, model.q_width, model.kv_width, 3 * model.gate_width)
    recurrent = sizes(False, 0, 0, _recurrent(model))
    adapters = fsdp2_layer_trained(run) if run.lora_rank else 0
    layer = model.max_layer_parameters + adapters
    fixed = allocates_gradients * _gradient_bytes(run, layout)
    if not layout.ddp:
        fixed += footprint.gathered_bytes(layer, model.embedding_parameters, BF16, not run.lora_rank)
    levels = 0
    if tower:
        levels = (1 + tower.deepstack) * (1 + run.train_tower)
        widths = tower.width, tower.mlp_width, tower.depth
        fixed += footprint.tower_bytes(*widths, DEFAULT_CHUNK_PATCHES, BF16, run.train_tower)
    layers = [attention if model.attends(index) else recurrent for index in range(model.layers)]
    setup = RankSetup(BF16, fused=run.fused, tiled=run.fused, ranks=layout.cp)
    return PackFootprint(layers, setup, fixed, levels, model.vocabulary, fused_head=run.fused)


def _recurrent(model: ModelSizes) -> int:
    """Count the values that the budget allows a recurrent layer for each token."""
    net = model.recurrent
    return footprint.RECURRENT_VALUES[True] * (net.channels + net.value_width) if net else 0


def _gradient_bytes(run: RunSpec, layout: RankLayout) -> float:
    return fsdp2_trained_itemsize(run) * fsdp2_trained(run) / shard_count(run, layout)


@cache
def _on_megatron(budget: float, stage: _MegatronStage, tokens: int, loss_tokens: int) -> KeptLayers:
    model, tp = stage.model, stage.tp
    mlp, routed = (model.shared_width, model.experts_per_token / tp) if model.experts else (model.mlp_width, 0.0)

    def sizes(queries: int, keys: int, other: float) -> LayerSizes:
        widths = model.width, queries // tp, keys // tp, mlp / tp
        layer = footprint.megatron_layer(*widths, BF16, True, stage.adapted, routed, model.mlp_width)
        return replace(layer, other_mixing=other / tp)

    attention, recurrent = sizes(model.q_width, model.kv_width, 3 * model.gate_width), sizes(0, 0, _recurrent(model))
    count = model.layers // stage.pp
    layers = [attention if model.attends(stage.number * count + index) else recurrent for index in range(count)]
    vocabulary = (stage.number == stage.pp - 1) * model.vocabulary / tp
    patches = DEFAULT_CHUNK_PATCHES if stage.number == 0 and model.tower else 0
    sizing = footprint.megatron_footprint(layers, BF16, stage.cp, 1 / tp, vocabulary, patches, stage.train_tower)
    return chosen_within(budget, sizing.of(tokens, loss_tokens))

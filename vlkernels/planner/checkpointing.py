"""What a pack keeps for backward: as the trainer's flags say, or as the runtime chooses within a budget."""

from functools import cache
from math import ceil
from typing import NamedTuple

from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES
from vlkernels.memory import footprint
from vlkernels.memory.footprint import LayerSizes, Setup, Sizing
from vlkernels.memory.policy import IN_TRANSIT, Choice, PackBytes
from vlkernels.planner.layouts import Layout, Work
from vlkernels.planner.parts import BF16
from vlkernels.planner.run import Run
from vlkernels.planner.sizes import Model
from vlkernels.planner.weights import fsdp2_layer_trained, fsdp2_trained, fsdp2_trained_element


class Retention(NamedTuple):
    """Of one pipeline stage."""

    choice: Choice
    budget: float | None = None  # None where the flags decide
    least: float = 0.0  # that a budget must have
    step: int | None = None  # on the ladder; also None if the budget is below the least


class Kept(NamedTuple):
    """The bytes that one layer can keep."""

    input: float
    attention: float
    whole: float
    whole_recurrent: float = 0.0


class _Stage(NamedTuple):
    """All that Megatron's sizes depend on. Many layouts have it in common."""

    model: Model
    adapted: bool
    train_tower: bool
    tp: int
    pp: int
    cp: int
    number: int


def as_flagged(run: Run, layout: Layout) -> Retention:
    recomputed = run.model.layers // layout.pp * (run.recompute == "full")
    return Retention(Choice(recomputed, recomputed, recomputed * run.offloads_checkpoints))


def within(budget: float, run: Run, layout: Layout, work: Work, stage: int) -> Retention:
    """What the driver would choose for the step's last pack."""
    tokens, scored = ceil(work.tokens / layout.cp), ceil(work.scored / layout.cp)
    if run.trainer.on_megatron:
        sizes = _Stage(run.model, bool(run.lora_rank), run.train_tower, layout.tp, layout.pp, layout.cp, stage)
        return _on_megatron(budget, sizes, tokens, scored)
    retention = _chosen(budget, _fsdp2_sizing(run, layout, work).of(tokens, scored), run.offloads_checkpoints)
    first_pack = (work.in_a_step > 1) * _gradient_bytes(run)  # it has yet to allocate those
    return retention._replace(least=retention.least + first_pack)


def _chosen(budget: float, sizes: PackBytes, offload: bool = False) -> Retention:
    step = sizes.first_level_within(budget, offload)
    choice = Choice.at(sizes.max_level if step is None else step, len(sizes.layers), offload)
    return Retention(choice, budget, sizes.peak(sizes.max_level), step)


def kept_bytes(model: Model, choice: Choice, kept: Kept, layers: int) -> float:
    """By the first so many layers of a stage."""
    recomputed, without = min(choice.recomputed, layers), min(choice.without_attention, layers)
    attending = model.attending(layers) - model.attending(recomputed)
    return (
        kept.input * (recomputed - min(choice.offloaded, layers))
        + kept.attention * (model.attending(recomputed) - model.attending(without))
        + kept.whole * attending
        + kept.whole_recurrent * (layers - recomputed - attending)
    )


def fetched_bytes(choice: Choice, kept: Kept, layer: int) -> float:
    """The input that comes back from CPU memory during this layer's backward, for the layer before."""
    return (IN_TRANSIT - 1) * kept.input * (0 < layer <= choice.offloaded)


def _fsdp2_sizing(run: Run, layout: Layout, work: Work) -> Sizing:
    model, tower, net = run.model, run.model.tower, run.model.recurrent

    def sizes(attends: bool, queries: int, keys: int, other: int) -> LayerSizes:
        copies, casts = bool(model.experts) * model.experts_per_token, BF16 * fsdp2_layer_trained(run, attends)
        inner = model.active_mlp_width
        return LayerSizes(model.width, queries, keys, inner, not model.experts, copies, other, weight_casts=casts)

    attention = recurrent = sizes(True, model.q_width, model.kv_width, 3 * model.gate_width)
    if net:
        recurrent = sizes(False, 0, 0, footprint.RECURRENT_VALUES[True] * (net.channels + net.value_width))
    adapters = fsdp2_layer_trained(run) if run.lora_rank else 0
    layer = model.layer_parameters + adapters
    fixed: float = footprint.gathered_bytes(layer, model.embedding_parameters, BF16, not run.lora_rank)
    fixed += (work.in_a_step == 1) * _gradient_bytes(run)
    levels = 0
    if tower:
        levels = (1 + tower.deepstack) * (1 + run.train_tower)
        widths = tower.width, tower.mlp_width, tower.depth
        fixed += footprint.tower_bytes(*widths, DEFAULT_CHUNK_PATCHES, BF16, run.train_tower)
    layers = [attention if model.attends(index) else recurrent for index in range(model.layers)]
    return Sizing(layers, Setup(BF16, ranks=layout.cp), fixed, levels, model.vocabulary)


def _gradient_bytes(run: Run) -> float:
    return fsdp2_trained_element(run) * fsdp2_trained(run) / run.gpus


@cache
def _on_megatron(budget: float, stage: _Stage, tokens: int, scored: int) -> Retention:
    model, tp = stage.model, stage.tp
    mlp, routed = (0.0, model.experts_per_token / tp) if model.experts else (model.mlp_width / tp, 0.0)
    widths = model.width, model.q_width // tp, model.kv_width // tp, mlp
    layers = [footprint.megatron_layer(*widths, BF16, True, stage.adapted, routed, model.mlp_width)]
    layers *= model.layers // stage.pp
    vocabulary = (stage.number == stage.pp - 1) * model.vocabulary / tp
    patches = DEFAULT_CHUNK_PATCHES if stage.number == 0 and model.tower else 0
    sizing = footprint.megatron_sizing(layers, BF16, stage.cp, 1 / tp, vocabulary, patches, stage.train_tower)
    return _chosen(budget, sizing.of(tokens, scored))

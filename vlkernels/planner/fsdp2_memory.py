"""One GPU's memory under Transformers and FSDP2, at each moment that can be the peak.

The terms count the tensors that are alive. Without vlkernels, CP is all-to-all in the decoder alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

from vlkernels.layout.rules import head_calls
from vlkernels.planner.activations import head_chunk_bytes, head_gradient_copies, levels_of, tower_bytes
from vlkernels.planner.checkpointing import Retention
from vlkernels.planner.layouts import Layout, Work
from vlkernels.planner.parts import BF16, FP32, Parts
from vlkernels.planner.run import Run
from vlkernels.planner.transformers_layers import Layers
from vlkernels.planner.weights import (
    fsdp2_decoder_trained,
    fsdp2_layer_trained,
    fsdp2_trained,
    fsdp2_trained_element,
    tower_trained,
)


class _Units(NamedTuple):
    """The bytes of FSDP2's units, or of their gradients, once gathered."""

    layer: float
    table: float  # the embedding or the head, where each is a unit of its own
    root: float  # it stays gathered for a whole pass


def resident(run: Run, layout: Layout, work: Work, stage: int) -> Parts:
    """Between two packs."""
    element, trained = fsdp2_trained_element(run), fsdp2_trained(run)
    shards = BF16 * run.model.parameters + element * trained if run.lora_rank else FP32 * run.model.parameters
    return Parts(shards / run.gpus, (2 + (work.in_a_step > 1)) * element * trained / run.gpus)


def moments(run: Run, layout: Layout, work: Work, stage: int, retention: Retention) -> Iterator[Parts]:
    """A unit is gathered into a buffer, and then copied out of it. The buffer lives until the next unit's is full."""
    model, trainer, full = run.model, run.trainer, not run.lora_rank
    shards, states, *_ = resident(run, layout, work, stage)
    (unit, table, root), gradients = _units(run)
    gathered, buffers, layers = shards + root, run.gpus > 1, Layers(run, layout, work, retention)
    tower = tower_bytes(run, layout, work, run.recompute == "full")
    pixels = 0 if run.packed else 2 * tower.pixels  # the processor's, in fp32

    # The tower, the embedding, the first layer and the last.
    features, hidden = tower.kept + levels_of(run) * tower.level, layers.hidden
    if run.has_media:
        yield Parts(gathered + root * buffers, states, pixels + tower.pixels, tower.forward)
    yield Parts(gathered + table + table * buffers, states, pixels, features, hidden)
    yield Parts(gathered + unit + ((table or root) + unit) * buffers, states, pixels, features, hidden)
    earlier = layers.kept_below(model.layers - 1)
    yield Parts(gathered + unit + 2 * unit * buffers, states, pixels, features, earlier + 2 * hidden)

    # The head, as it is gathered and in its backward.
    rows = (work.tokens if trainer.all_logits and not run.packed else work.scored) / layout.cp
    regathers = trainer.reshards_head and run.packed and head_calls(rows, model.vocabulary) > 1
    head, kept, head_gradient = gathered + table, layers.kept_in_all(), full * BF16 * model.embedding_parameters
    yield Parts(head + (table + max(unit, regathers * table)) * buffers, states, pixels, tower.kept, kept)
    summing = run.packed * head_gradient * head_gradient_copies(rows, model.vocabulary)
    yield Parts(head + unit * buffers, states + summing, pixels, tower.kept, kept, _logits_bytes(run, rows))

    # In backward the next unit is on its way, and the gradients of the one before wait in a buffer to be reduced.
    reducing = FP32 / BF16 if full and trainer.fp32_reduction else 1
    yield Parts(gathered + unit * buffers, states + (1 + reducing) * gradients.table, pixels, tower.kept, kept)
    shard = fsdp2_trained_element(run) / run.gpus  # for each trained parameter
    new = (work.in_a_step == 1) * shard  # a step's only pack allocates the gradients' shards as it goes
    mlp_gradient, last = full * BF16 * model.feed_forward_parameters, model.layers - 1
    for index in layers.fullest():
        weights = gathered + (unit if index else table or unit) * buffers
        held = states + (head_gradient * new / BF16 if table else head_gradient)
        held += new * (fsdp2_decoder_trained(run, model.layers) - fsdp2_decoder_trained(run, index + 1))
        held += reducing * (gradients.layer if index < last else gradients.table)
        levels = tower.kept + run.train_tower * tower.level * max(0, levels_of(run) - 1 - index)  # their gradients
        decoder = layers.backward(index)
        summed = mlp_gradient * (3 if decoder.has_tiles else 1)  # over tiles, out of place
        yield Parts(weights + unit, held + summed, pixels, levels, decoder.in_mlp)
        yield Parts(weights + unit, held + mlp_gradient, pixels, levels, decoder.in_mixer)
        yield Parts(weights, held + (1 + reducing) * gradients.layer, pixels, levels, decoder.after)

    # The embedding's backward, the tower's, the root's reduction, and the optimizer's step.
    final = states + new * fsdp2_trained(run)
    if table:
        yield Parts(gathered + table * (1 + buffers), final + reducing * gradients.layer, pixels, tower.kept, hidden)
        yield Parts(gathered, final + (1 + reducing) * gradients.table, pixels, tower.kept, hidden)
    if run.train_tower and run.has_media:
        waiting = reducing * (gradients.table or gradients.layer)
        yield Parts(gathered, final + gradients.root + waiting, pixels, tower.backward)
    yield Parts(shards, final + (1 + reducing) * gradients.root, pixels)
    yield Parts(shards, final + trainer.adam_copies * shard * fsdp2_trained(run))


def _units(run: Run) -> tuple[_Units, _Units]:
    """Their weights, and their gradients."""
    model, full, small = run.model, not run.lora_rank, run.trainer.small_units
    table = model.embedding_parameters * (small and not model.tied)
    blocks = model.tower.depth * model.tower.block_parameters if model.tower and small else 0
    tables = (2 - model.tied) * model.embedding_parameters - 2 * table  # in the root
    weights = model.layer_parameters, table, tables + model.tower_parameters - blocks
    trained = fsdp2_layer_trained(run), full * table, tower_trained(run) + full * (tables - run.train_tower * blocks)
    return _Units(*(BF16 * count for count in weights)), _Units(*(BF16 * count for count in trained))


def _logits_bytes(run: Run, rows: float) -> float:
    if run.packed:
        return head_chunk_bytes(rows, run.model.vocabulary)
    # verl has them before and after the temperature, and a gradient. Others add a log-softmax in fp32, with gradients.
    return (3 * BF16 if run.trainer.all_logits else BF16 + 3 * FP32) * rows * run.model.vocabulary

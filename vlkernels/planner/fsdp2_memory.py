"""One GPU's memory under Transformers, with FSDP2 or DDP, at each moment that can be the peak.

The terms count the tensors that are alive. Without vlkernels, CP is all-to-all in the decoder alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

from vlkernels.layout.rules import head_calls
from vlkernels.planner.activations import chunked_head, feature_levels, tower_activations
from vlkernels.planner.checkpointing import KeptLayers
from vlkernels.planner.layouts import RankLayout, RankWork, shard_count
from vlkernels.planner.memory_use import MemoryUse
from vlkernels.planner.run import BF16, FP32, RunSpec
from vlkernels.planner.transformers_layers import LayerActivations
from vlkernels.planner.weights import (
    frozen_bytes,
    fsdp2_decoder_trained,
    fsdp2_layer_trained,
    fsdp2_trained,
    fsdp2_trained_itemsize,
    tower_trained,
)


class _Units(NamedTuple):
    """The bytes of FSDP2's units, or of their gradients, once gathered."""

    layer: float
    table: float  # the embedding or the head, where each is a unit of its own
    root: float  # it stays gathered for a whole pass


def resident(run: RunSpec, layout: RankLayout, work: RankWork, stage: int) -> MemoryUse:
    """Size what stays between two packs: the shards of the weights, of Adam's moments and of any gradients."""
    itemsize, trained = fsdp2_trained_itemsize(run), fsdp2_trained(run)
    weights = frozen_bytes(run) + itemsize * trained if run.lora_rank else FP32 * run.model.parameters
    weights += (run.has_reference_model and not run.trainer.offloads_reference) * BF16 * run.model.parameters
    copies, shards = 2 + (work.per_step > 1) + layout.ddp, shard_count(run, layout)  # DDP's buckets are one more
    return MemoryUse(weights / shards, copies * itemsize * trained / shards)


def moments(run: RunSpec, layout: RankLayout, work: RankWork, stage: int, kept: KeptLayers) -> Iterator[MemoryUse]:
    """Yield each candidate for the peak. A unit is gathered through a buffer, which lives until the next is full."""
    model, trainer, tunes_all = run.model, run.trainer, not run.lora_rank
    shards, states, *_ = resident(run, layout, work, stage)
    (layer, table, root), gradients = (_Units(0, 0, 0),) * 2 if layout.ddp else _units(run)
    gathered, buffered, layers = shards + root, run.gpus > 1, LayerActivations(run, layout, work, kept)
    tower = tower_activations(run, layout, work, run.recompute == "full")
    pixels = 0 if run.packed else 2 * tower.pixels  # the processor's, in fp32

    def moment(weights: float, optimizer: float, features: float, decoder: float = 0, logits: float = 0) -> MemoryUse:
        return MemoryUse(weights, optimizer, pixels, features, decoder, logits)

    # Forward: the tower, the embedding, the first layer and the last.
    features, hidden = tower.kept + feature_levels(run) * tower.level, layers.hidden
    if run.has_media:
        yield MemoryUse(gathered + root * buffered, states, pixels + tower.pixels, tower.forward)
    yield moment(gathered + table + table * buffered, states, features, hidden)
    yield moment(gathered + layer + ((table or root) + layer) * buffered, states, features, hidden)
    earlier = layers.kept_below(model.layers - 1)
    yield moment(gathered + layer + 2 * layer * buffered, states, features, earlier + 2 * hidden)

    # The head, as it is gathered and in its backward.
    head_tokens = (work.tokens if trainer.all_logits and not run.packed else work.loss_tokens) / layout.cp
    regathers = trainer.reshards_head and run.packed and head_calls(head_tokens, model.vocabulary) > 1
    head, decoder, head_gradient = gathered + table, layers.kept_in_all(), tunes_all * BF16 * model.embedding_parameters
    yield moment(head + (table + max(layer, regathers * table)) * buffered, states, tower.kept, decoder)
    if run.packed:
        logits, summing = chunked_head(head_tokens, model.vocabulary, head_gradient)
    else:  # verl has logits around the temperature, and a gradient; others a log-softmax in fp32, with gradients
        logits, summing = (3 * BF16 if trainer.all_logits else BF16 + 3 * FP32) * head_tokens * model.vocabulary, 0
    yield moment(head + layer * buffered, states + summing, tower.kept, decoder, logits)

    # In backward the next unit is on its way, and the gradients of the one before wait in a buffer to be reduced.
    reducing = FP32 / BF16 if tunes_all and trainer.fp32_reduction else 1  # that buffer, over the gradients' size
    yield moment(gathered + layer * buffered, states + (1 + reducing) * gradients.table, tower.kept, decoder)
    shard = fsdp2_trained_itemsize(run) / shard_count(run, layout)  # bytes for each trained parameter
    new_shard = shard if work.per_step == 1 else 0  # a step's only pack allocates the gradients' shards as it goes
    mlp_gradient, last = tunes_all * BF16 * model.feed_forward_parameters, model.layers - 1
    for index in layers.fullest():
        weights = gathered + (layer if index else table or layer) * buffered
        held = states + (head_gradient * new_shard / BF16 if table else head_gradient)
        held += new_shard * (fsdp2_decoder_trained(run, model.layers) - fsdp2_decoder_trained(run, index + 1))
        held += reducing * (gradients.layer if index < last else gradients.table)
        levels = tower.kept + run.train_tower * tower.level * max(0, feature_levels(run) - 1 - index)  # their gradients
        backward = layers.backward(index)
        summed = mlp_gradient * (3 if backward.has_tiles else 1)  # over tiles, out of place
        yield moment(weights + layer, held + summed, levels, backward.in_mlp)
        yield moment(weights + layer, held + mlp_gradient, levels, backward.in_mixer)
        yield moment(weights, held + (1 + reducing) * gradients.layer, levels, backward.after)

    # The embedding's backward, the tower's, the root's reduction, and the optimizer's step.
    final = states + new_shard * fsdp2_trained(run)
    if table:
        yield moment(gathered + table * (1 + buffered), final + reducing * gradients.layer, tower.kept, hidden)
        yield moment(gathered, final + (1 + reducing) * gradients.table, tower.kept, hidden)
    if run.train_tower and run.has_media:
        waiting = reducing * (gradients.table or gradients.layer)
        yield moment(gathered, final + gradients.root + waiting, tower.backward)
    yield moment(shards, final + (1 + reducing) * gradients.root, 0)
    yield MemoryUse(shards, final + trainer.adam_copies * shard * fsdp2_trained(run))


def forward_gathered_bytes(run: RunSpec) -> float:
    """Size what FSDP2 has gathered in a forward pass: the root, one unit, and the buffers of the last two."""
    layer, table, root = _units(run)[0]
    return root + 2 * max(layer, table) + layer


def _units(run: RunSpec) -> tuple[_Units, _Units]:
    """Size the units' weights, and their gradients."""
    model, tunes_all, small = run.model, not run.lora_rank, run.trainer.small_units
    table = model.embedding_parameters * (small and not model.tied)
    blocks = model.tower.depth * model.tower.block_parameters if model.tower and small else 0
    tables = (2 - model.tied) * model.embedding_parameters - 2 * table  # in the root
    weights = model.max_layer_parameters, table, tables + model.tower_parameters - blocks
    in_root = tower_trained(run) + tunes_all * (tables - run.train_tower * blocks)
    trained = fsdp2_layer_trained(run), tunes_all * table, in_root
    return _Units(*(BF16 * count for count in weights)), _Units(*(BF16 * count for count in trained))

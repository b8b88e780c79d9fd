"""One GPU's memory under Transformers and FSDP2, set up as in the example, at each moment that can be the peak.

The terms count the tensors that are alive. Without vlkernels, CP is all-to-all in the decoder alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

from vlkernels.planner.activations import attention_backward_bytes, head_chunk_bytes, levels_of, tower_bytes
from vlkernels.planner.layouts import Layout, work_of
from vlkernels.planner.parts import BF16, FP32, Parts
from vlkernels.planner.run import Run
from vlkernels.planner.weights import fsdp2_layer_trained, fsdp2_root_trained, fsdp2_trained
from vlkernels.rules import mlp_tiles


class _Layer(NamedTuple):
    saved: float  # for backward
    in_mlp: float  # the most in all, in the MLP's backward
    in_attention: float  # and in the attention's
    tiled: bool


def moments(run: Run, layout: Layout) -> Iterator[Parts]:
    model, work, full = run.model, work_of(run, layout), not run.lora_rank
    stored = FP32 if full else BF16
    shards = stored * (model.parameters + (0 if full else fsdp2_trained(run))) / run.gpus
    states = 3 * stored * fsdp2_trained(run) / run.gpus  # gradients and Adam's moments
    if run.engine_sleeps:
        yield Parts(shards, states, engine=run.engine_bytes)  # during the rollout

    # The root unit stays gathered for a whole pass. A unit is gathered into a buffer, and then copied out of it.
    root = BF16 * (model.parameters - model.layers * model.layer_parameters)
    unit, buffers = BF16 * model.layer_parameters, run.gpus > 1
    gathered = shards + root
    unit_gradient, root_gradient = BF16 * fsdp2_layer_trained(run), BF16 * fsdp2_root_trained(run)
    head_gradient = full * BF16 * model.embedding_parameters
    reducing = stored / BF16  # a unit's gradients are copied into a buffer of the stored type

    tokens, recomputes = work.tokens / layout.cp, run.recompute == "full"
    hidden, layer = BF16 * tokens * model.width, _layer(run, layout, tokens)
    per_layer = 0 if run.offloads_checkpoints else hidden if recomputes else layer.saved
    earlier, layer_input = (model.layers - 1) * per_layer, hidden * recomputes

    tower = tower_bytes(run, layout, recomputes)
    pixels = 0 if run.packed else 2 * tower.pixels  # the processor's, in fp32
    features = tower.kept + levels_of(run) * tower.level
    if run.prompt.frames:
        yield Parts(gathered + root * buffers, states, pixels + tower.pixels, tower.forward)
    yield Parts(gathered + unit + (root + unit) * buffers, states, pixels, features, hidden)  # the first layer
    yield Parts(gathered + unit + 2 * unit * buffers, states, pixels, features, earlier + 2 * hidden)  # the last

    rows = work.samples * run.completion_tokens / layout.cp
    if run.packed:  # the head's gradient is summed over its chunks, out of place
        logits, summing = head_chunk_bytes(rows, model.vocabulary), 3 * head_gradient
    else:  # the logits, their log-softmax, and the gradients of both
        logits, summing = (BF16 + 3 * FP32) * rows * model.vocabulary, 0
    yield Parts(gathered + unit * buffers, states + summing, pixels, tower.kept, earlier + per_layer + hidden, logits)

    # In backward the next unit is on its way. After the last layer, another's gradients are being reduced too.
    weights, optimizer = gathered + unit + unit * buffers, states + head_gradient + reducing * unit_gradient
    mlp_gradient = full * BF16 * max(1, model.experts) * model.mlp_parameters
    summed = mlp_gradient * (3 if layer.tiled else 1)  # over tiles, out of place
    for held, below in ((states + head_gradient, earlier), (optimizer, max(0, earlier - per_layer))):
        yield Parts(weights, held + summed, pixels, tower.kept, below + layer_input + layer.in_mlp)
        yield Parts(weights, held + mlp_gradient, pixels, tower.kept, below + layer_input + layer.in_attention)
    if run.train_tower and run.prompt.frames:
        deepstack = tower.kept + (levels_of(run) - 1) * tower.level  # their gradients, in the first layer
        yield Parts(weights, optimizer + mlp_gradient, pixels, deepstack, layer_input + layer.in_attention)
        yield Parts(gathered, states + root_gradient + reducing * unit_gradient, pixels, tower.backward)
    yield Parts(shards, states + (1 + reducing) * root_gradient, pixels)  # the root's gradients are reduced last


def _layer(run: Run, layout: Layout, tokens: float) -> _Layer:
    model, column = run.model, BF16 * tokens
    hidden, heads = column * model.width, column * (model.q_width + model.kv_width)
    # A norm keeps its input in fp32, its output, and for a trained weight the normalised input too.
    norm = (3 if run.lora_rank else 4) * hidden
    # q and k before and after their norm and rotation, v and the output. Stock's two norms are as above.
    attention = norm + (3 if run.packed else 4 if run.lora_rank else 5) * heads

    routed = model.experts_per_token * model.width if model.experts else 0
    wide = model.experts_per_token * model.mlp_width
    tiles = mlp_tiles(tokens, routed or wide) if run.packed else 1
    mlp = norm + column * (4 * wide + 3 * routed)
    mlp_backward = mlp + column * (routed or 2 * wide)
    kept, in_mlp = (hidden, 2 * hidden + mlp_backward / tiles) if tiles > 1 else (mlp, mlp_backward)
    in_attention = attention + hidden + attention_backward_bytes(run, layout, tokens)
    return _Layer(attention + kept, attention + hidden + in_mlp, in_attention, tiles > 1)

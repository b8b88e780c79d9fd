"""One GPU's memory under Megatron, at each moment that can be the peak.

The terms count the tensors that are alive, with sequence parallelism and a fused SwiGLU.
"""

from collections.abc import Iterator

from vlkernels.planner.activations import (
    TowerActivations,
    attention_backward_bytes,
    chunked_head,
    feature_levels,
    tower_activations,
)
from vlkernels.planner.checkpointing import KeptBytes, KeptLayers, fetched_bytes, kept_bytes
from vlkernels.planner.layouts import RankLayout, RankWork
from vlkernels.planner.memory_use import MemoryUse
from vlkernels.planner.run import BF16, FP32, RunSpec
from vlkernels.planner.weights import megatron_parameters, tower_trained


def resident(run: RunSpec, layout: RankLayout, work: RankWork, stage: int) -> MemoryUse:
    """Size what stays between two packs."""
    counts = megatron_parameters(run, layout, stage)
    weights = BF16 * counts.held * (1 + run.has_reference_model)
    return MemoryUse(weights, FP32 * counts.trained + (0 if run.offload else 3 * FP32 * counts.optimized))


def moments(run: RunSpec, layout: RankLayout, work: RankWork, stage: int, kept: KeptLayers) -> Iterator[MemoryUse]:
    model, tunes_all, choice = run.model, not run.lora_rank, kept.choice
    weights, optimizer, *_ = resident(run, layout, work, stage)
    tokens, layers = work.tokens / layout.cp, model.layers // layout.pp
    hidden, (saved, working) = BF16 * tokens * model.width / layout.tp, _layer(run, layout, tokens)
    sizes = KeptBytes(hidden, hidden * model.q_width / model.width, saved, saved)
    in_flight = min(work.per_step, layout.pp - stage)  # packs between their forward and their backward
    per_pack = kept_bytes(model, choice, sizes, layers) + hidden
    # Megatron gathers a layer's input into one buffer that it never frees.
    decoder = in_flight * per_pack + (layout.tp > 1 and tunes_all) * layout.tp * hidden

    tower = tower_activations(run, layout, work) if stage == 0 or not run.packed else TowerActivations()
    # Stock ms-swift keeps each sample of a generation on the device, with its own pixels in fp32.
    sample_pixels = 0 if run.packed else FP32 / BF16 * tower.pixels
    held = run.global_batch * run.steps_per_generation / layout.dp if run.trainer.holds_pixels else in_flight
    pixels, features = sample_pixels * held, 0.0
    if stage == 0 and run.has_media:
        # Stock keeps DeepStack's levels for all of a CP rank's tokens, and not only for its slice.
        level = hidden if run.packed else tower.level / layout.cp
        per_video = tower.kept + (feature_levels(run) - 1) * level
        features, earlier = in_flight * per_video, (in_flight - 1) * per_video
        embedded = 0 if run.packed else BF16 * work.tokens * model.width
        rest = decoder - per_pack
        yield MemoryUse(weights, optimizer, pixels + tower.pixels, earlier + tower.forward, rest + embedded)
        yield MemoryUse(weights, optimizer, pixels + sample_pixels + tower.pixels, tower.forward, embedded)  # old pass
        yield MemoryUse(weights, optimizer + BF16 * tower_trained(run), pixels, earlier + tower.backward, rest)

    # A MoE's dispatcher holds on to its layer's input and that input's gradient, after backward too.
    lingering = bool(model.experts) * choice.recomputed * hidden
    for index in {layers - 1, choice.recomputed - 1} - {-1}:
        own = kept_bytes(model, choice, sizes, index + 1) + fetched_bytes(choice, sizes, index) + hidden
        again = saved + (index < choice.offloaded) * hidden if index < choice.recomputed else 0
        yield MemoryUse(weights, optimizer, pixels, features, decoder - per_pack + own + again + lingering + working)

    if stage == layout.pp - 1:
        vocabulary = model.vocabulary / layout.tp
        gradient = tunes_all * BF16 * vocabulary * model.width
        if run.packed:
            logits, summing = chunked_head(work.loss_tokens / layout.cp, vocabulary, gradient)
            yield MemoryUse(weights, optimizer + summing, pixels, features, decoder, logits / 2)
        else:
            yield MemoryUse(weights, optimizer, pixels, features, decoder, (BF16 + FP32) * tokens * vocabulary)


def _layer(run: RunSpec, layout: RankLayout, tokens: float) -> tuple[float, float]:
    """Size what a layer saves for a CP rank's `tokens`, and the most on top of that in its backward.

    With recurrent layers, every layer counts as the larger of the two kinds.
    """
    model, column = run.model, BF16 * tokens / layout.tp  # TP splits narrow tensors by rows, and wide ones by columns
    routed, wide = model.experts_per_token * model.width, model.active_mlp_width
    # Both norms' inputs and outputs; q, k and v, then q and k before and after rotation; the attention's output.
    attention = 4 * model.width + 4 * model.q_width + 3 * model.kv_width + 3 * model.gate_width
    if net := model.recurrent:  # the channels around the convolution and after their norm, and the gated values
        attention = max(attention, 4 * model.width + 3 * net.channels + 4 * net.value_width)
    rotary = 4 * model.head_size * layout.tp
    mlp = 3 * wide + (routed if model.experts else 0)  # gate, up and their product; experts add their inputs
    # The sorted copies of the routed tokens; an adapter's output beside gate and up; or their gradients.
    working = column * (2 * wide + 4 * routed if model.experts else (3 if run.lora_rank else 2) * wide + model.width)
    attending = attention_backward_bytes(run, layout, tokens) - column * mlp  # the MLP's are gone by then
    return column * (attention + rotary + mlp), max(working, attending)

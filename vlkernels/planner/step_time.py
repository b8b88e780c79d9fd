"""An estimate of the time of a model's passes, from FLOPs, traffic and pipeline bubbles. It is good for ranking only.

Every FLOP runs at one rate, and a message costs only its bytes.
"""

from typing import NamedTuple

from vlkernels.layout.rules import heads_sent
from vlkernels.planner.activations import last_layer_share, media_count, mlp_tile_count
from vlkernels.planner.checkpointing import KeptLayers
from vlkernels.planner.layouts import RankLayout, RankWork, ulysses_size, work_of
from vlkernels.planner.run import BF16, FP32, RunSpec
from vlkernels.planner.trainers import TRL
from vlkernels.planner.weights import fsdp2_trained, fsdp2_trained_itemsize, megatron_parameters

_ATTENTION_BACKWARD = 2.5  # times its forward
_RULE_CHUNK = 64  # tokens that the delta rule takes at once


class Passes(NamedTuple):
    """What is done with one pack."""

    forwards: int  # without recomputation
    backward: bool = True
    encodes: bool = True  # whether a frozen tower has yet to run


class _LayerPasses(NamedTuple):
    """How often a pack goes through the mean layer."""

    first: int  # forward, before backward
    linear: float  # forward through its linear modules, with recomputation
    attention: float  # through its attention, likewise
    backward: bool


def pack_seconds(run: RunSpec, layout: RankLayout, work: RankWork, checkpoints: KeptLayers, passes: Passes) -> float:
    """Time one pack under Transformers."""
    compute = sum(_parts_seconds(run, layout, work, checkpoints, passes))
    return compute if layout.ddp else max(compute, _fsdp_seconds(run, passes))


def reduction_seconds(run: RunSpec, layout: RankLayout) -> float:
    """Time DDP's all-reduce of a step's gradients."""
    return layout.ddp * 2 * spread_seconds(run, fsdp2_trained_itemsize(run) * fsdp2_trained(run))


def spread_seconds(run: RunSpec, size: float) -> float:
    """Time an all-gather or a reduce-scatter of so many bytes over all the GPUs."""
    return size * (run.gpus - 1) / run.gpus / _bandwidth(run, run.gpus, run.gpus_per_node)


def _parts_seconds(
    run: RunSpec, layout: RankLayout, work: RankWork, checkpoints: KeptLayers, passes: Passes
) -> tuple[float, float, float]:
    """Time the tower, one stage's layers and the head."""
    layers = _decoder_seconds(run, layout, work, checkpoints, passes) / layout.pp
    offloaded = 2 * BF16 * checkpoints.choice.offloaded * run.model.width * work.tokens / (layout.tp * layout.cp)
    layers = max(layers, passes.backward * offloaded / (run.rates.cpu_gbytes * 1e9))  # on a stream of its own
    return _tower_seconds(run, layout, work, passes), layers, _head_seconds(run, layout, work, passes)


def step_seconds(run: RunSpec, layout: RankLayout, checkpoints: KeptLayers) -> float:
    """Time one optimizer step by itself, with the tower and any passes of the old policy and the reference."""
    work, forwards = work_of(run, layout), forward_passes(run)
    if not run.trainer.on_megatron:
        packs = work.per_step * pack_seconds(run, layout, work, checkpoints, Passes(forwards))
        return packs + reduction_seconds(run, layout)
    tower, layers, head = _parts_seconds(run, layout, work, checkpoints, Passes(forwards))
    if layout.pp > 1:
        boundary = BF16 * work.tokens * run.model.width / (layout.tp * layout.cp)
        layers += (forwards + 1) * boundary / _bandwidth(run, run.gpus)
    # The first pack goes through every stage, and each further one adds the time of the slowest.
    slowest = layers + (tower + head if layout.pp == 1 else max(tower, head))
    return tower + layout.pp * layers + head + (work.per_step - 1) * slowest + _update_seconds(run, layout)


def forward_passes(run: RunSpec) -> int:
    """Count the passes of policy, reference and old policy. TRL corrects an engine's samples by the last."""
    is_off_policy = run.steps_per_generation > 1 or (run.trainer is TRL and run.engine_share > 0)
    return 1 + (run.beta > 0) + (is_off_policy or (run.trainer.always_old_pass and not run.packed))


def _backward(run: RunSpec) -> int:
    """Return a linear layer's backward cost, in forwards. A frozen one needs no gradient for its weight."""
    return 1 if run.lora_rank else 2


def _flop_seconds(run: RunSpec, flops: float) -> float:
    return flops / (run.rates.tflops * 1e12)


def _bandwidth(run: RunSpec, span: int, local_ranks: int = 1) -> float:
    """Return the bytes a second among `span` consecutive ranks. A collective uses all its local ranks' cards."""
    across = min(run.rates.node_gbytes, local_ranks * run.rates.network_gbytes)
    return 1e9 * (run.rates.node_gbytes if run.in_one_node(span) else across)


def _decoder_seconds(run: RunSpec, layout: RankLayout, work: RankWork, kept: KeptLayers, pack: Passes) -> float:
    model, choice, layers, (forwards, backward, _) = run.model, kept.choice, run.model.layers // layout.pp, pack
    selective = run.recompute == "selective" and run.trainer.on_megatron
    again = model.attending(layers if selective else choice.without_attention) / max(1, model.attending(layers))
    passes = _LayerPasses(
        forwards, forwards + backward * choice.recomputed / layers, forwards + backward * again, backward
    )
    mixers = model.attention_layers * _attention_seconds(run, layout, work, passes)
    if model.recurrent:
        mixers += (model.layers - model.attention_layers) * _recurrence_seconds(run, layout, work, passes)

    # The last layer makes only keys and values for the tokens whose output nothing reads.
    unread = 1 - last_layer_share(run, work)
    if unread:
        pairs = _attended_pairs(run, work) - work.loss_tokens * (run.prompt.tokens + run.tail_tokens / 2)
        skipped = 4 * model.q_width * pairs * (passes.attention + backward * _ATTENTION_BACKWARD)
        others = model.attention_parameters + model.width * (3 * model.active_mlp_width - 2 * model.kv_width)
        skipped += 2 * others * unread * work.tokens * (passes.linear + backward * _backward(run))
        mixers -= _flop_seconds(run, skipped / layout.cp)
    if kept.budget is None and mlp_tile_count(run, layout, work) > 1:  # tiles run again, with a checkpoint or without
        passes = passes._replace(linear=forwards + backward)
    return mixers + model.layers * _mlp_seconds(run, layout, work, passes)


def _linear_seconds(run: RunSpec, layout: RankLayout, work: RankWork, active: float, held: float) -> float:
    """Time one pass. With few tokens for each weight, reading the weights takes longer than their products."""
    flops = 2 * active * work.tokens / (layout.tp * layout.cp)
    return max(_flop_seconds(run, flops), BF16 * held / (run.rates.memory_gbytes * 1e9))


def _attended_pairs(run: RunSpec, work: RankWork) -> float:
    """Count the pairs of a query and a key. A wave has no tokens of its prompt, but sees them all."""
    tails = work.samples * run.tail_tokens
    return (work.tokens - tails) ** 2 / 2 + tails * (run.prompt.tokens + run.tail_tokens / 2)


def _attention_seconds(run: RunSpec, layout: RankLayout, work: RankWork, passes: _LayerPasses) -> float:
    model, backward = run.model, passes.backward
    ranks, tokens, weights = layout.tp * layout.cp, work.tokens / layout.cp, run.model.attention_parameters
    linear = _linear_seconds(run, layout, work, weights, weights / layout.tp) * (
        passes.linear + backward * _backward(run)
    )
    attention = _flop_seconds(run, 4 * model.q_width * _attended_pairs(run, work) / ranks)
    attention *= passes.attention + backward * _ATTENTION_BACKWARD
    if work.is_wave(run):  # every rank gets all of its queries, and returns their outputs in fp32
        values = work.tokens * model.q_width * (layout.cp - 1) / layout.cp
        moved = values * ((BF16 + FP32) * passes.attention + backward * (3 * BF16 + FP32))
        return linear + attention + moved / _bandwidth(run, layout.cp)

    sent = heads_sent(layout.cp, model.heads // layout.tp, model.kv_heads // layout.tp, ulysses_size(run, layout))
    traded, passed_on = (BF16 * tokens * model.head_size * heads for heads in sent)
    ring = (
        passed_on * (passes.attention + 3 * backward) / _bandwidth(run, ranks)
    )  # backward also passes on fp32 gradients
    gathered = 2 * BF16 * tokens * model.width * (layout.tp - 1) / layout.tp
    exposed = (traded + gathered) * (passes.linear + backward) / _bandwidth(run, 1)  # only the ring is overlapped
    return linear + max(attention, ring) + exposed


def _recurrence_seconds(run: RunSpec, layout: RankLayout, work: RankWork, passes: _LayerPasses) -> float:
    """Under CP a rank runs all the tokens of some heads."""
    net, weights = run.model.recurrent, run.model.recurrent_parameters
    assert net is not None
    ranks, backward = layout.tp * layout.cp, passes.backward
    linear = _linear_seconds(run, layout, work, weights, weights / layout.tp)
    linear *= passes.linear + backward * _backward(run)
    per_head = 3 * net.key_size * net.value_size + _RULE_CHUNK * (3 * net.key_size + 2 * net.value_size)
    rule = _flop_seconds(run, 2 * per_head * work.tokens * -(-net.value_heads // ranks)) * (
        passes.linear + 2 * backward
    )
    traded = BF16 * (net.channels + net.value_width) * work.tokens * (layout.cp - 1) / (layout.cp * ranks)
    traded += 2 * BF16 * work.tokens * run.model.width * (layout.tp - 1) / ranks
    return linear + rule + traded * (passes.linear + backward) / _bandwidth(run, ranks)


def _mlp_seconds(run: RunSpec, layout: RankLayout, work: RankWork, passes: _LayerPasses) -> float:
    model = run.model
    held = model.feed_forward_parameters / (layout.ep if model.experts else layout.tp)
    is_fused = run.fused and not run.trainer.on_megatron and not model.experts  # its second run needs no output
    cost = passes.linear - is_fused * (passes.linear - passes.first) / 3 + passes.backward * _backward(run)
    linear = _linear_seconds(run, layout, work, 3 * model.width * model.active_mlp_width, held) * cost
    copies = model.experts_per_token * (layout.ep - 1) / layout.ep if model.experts else layout.tp - 1
    sent = 2 * copies * BF16 * model.width * work.tokens / (layout.tp * layout.cp)
    return linear + sent * (passes.linear + passes.backward) / _bandwidth(run, 1)


def _tower_seconds(run: RunSpec, layout: RankLayout, work: RankWork, pack: Passes) -> float:
    tower, media = run.prompt.tower, media_count(run, layout, work)
    if tower is None or work.is_wave(run):
        return 0.0
    patches = media.tokens * tower.merge**2
    flops = (
        media.number * patches * tower.depth * (2 * tower.block_parameters + 4 * tower.width * tower.keys_seen(patches))
    )
    flops += media.number * media.tokens * 2 * tower.merger_parameters(run.model.width)
    passes = (
        int(pack.encodes) if run.packed else pack.forwards
    )  # a frozen tower's features are kept for the later passes
    if run.train_tower:
        again = 2 if run.packed else 1  # a chunk runs again, and each block inside it
        passes = pack.forwards + pack.backward * (again + _backward(run))
    return _flop_seconds(run, flops / (layout.tp if run.splits_tower else 1)) * passes


def _head_seconds(run: RunSpec, layout: RankLayout, work: RankWork, passes: Passes) -> float:
    head_tokens = work.tokens if run.trainer.all_logits and not run.packed else work.loss_tokens
    flops = 2 * run.model.embedding_parameters * head_tokens / (layout.tp * layout.cp)
    return _flop_seconds(run, flops) * (passes.forwards + passes.backward * (run.packed + _backward(run)))


def _update_seconds(run: RunSpec, layout: RankLayout) -> float:
    """Megatron reduces the gradients and gathers the weights once a step."""
    counts, span = megatron_parameters(run, layout, 0), run.gpus // layout.pp
    sent = (FP32 + BF16) * (counts.trained - counts.optimized)
    to_cpu = (FP32 + BF16) * counts.optimized * run.offload
    return sent / _bandwidth(run, span, max(1, run.gpus_per_node // layout.tp)) + to_cpu / (run.rates.cpu_gbytes * 1e9)


def _fsdp_seconds(run: RunSpec, passes: Passes) -> float:
    """FSDP2 gathers every weight for each pass, while the layer before runs."""
    gradients = fsdp2_trained(run) * (FP32 if run.trainer.fp32_reduction and not run.lora_rank else BF16)
    weights = BF16 * run.model.parameters
    return spread_seconds(run, weights * passes.forwards + passes.backward * (weights + gradients))

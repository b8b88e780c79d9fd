"""An estimate of a training step's time from FLOPs, traffic and pipeline bubbles. It is good for ranking only.

Every FLOP runs at one rate, a message costs only its bytes, and the rollout is left out.
"""

from math import ceil

from vlkernels.planner.layouts import Layout, Work, ulysses_size, work_of
from vlkernels.planner.parts import BF16, FP32
from vlkernels.planner.run import MEGATRON, Run
from vlkernels.planner.weights import fsdp2_trained, megatron_share
from vlkernels.rules import heads_sent

_ATTENTION_BACKWARD = 2.5  # times its forward


def step_seconds(run: Run, layout: Layout) -> float:
    work = work_of(run, layout)
    layers = _layer_seconds(run, layout, work) * run.model.layers / layout.pp
    tower, head = _tower_seconds(run, layout), _head_seconds(run, layout, work)
    if run.trainer != MEGATRON:
        return work.in_a_step * _with_fsdp_traffic(run, layout, work, tower + layers + head)
    if layout.pp > 1:
        boundary = BF16 * work.tokens * run.model.width / (layout.tp * layout.cp)
        layers += (_forwards(run) + 1) * boundary / _link(run, run.gpus)
    # The first pack goes through every stage, and each further one adds the time of the slowest.
    slowest = layers + (tower + head if layout.pp == 1 else max(tower, head))
    return tower + layout.pp * layers + head + (work.in_a_step - 1) * slowest + _update_seconds(run, layout)


def _forwards(run: Run) -> int:
    """The policy's and the old policy's, and under ms-swift the reference's."""
    return 3 if run.trainer == MEGATRON else 2


def _backward(run: Run) -> int:
    """A linear layer's, in forwards. A frozen one needs no gradient for its weight."""
    return 1 if run.lora_rank else 2


def _compute(run: Run, flops: float) -> float:
    return flops / (run.rates.tflops * 1e12)


def _link(run: Run, span: int, local_ranks: int = 1) -> float:
    """Bytes a second within `span` consecutive ranks. A collective uses the network cards of all its local ranks."""
    across = min(run.rates.node_gbytes, local_ranks * run.rates.network_gbytes)
    return 1e9 * (run.rates.node_gbytes if run.in_one_node(span) else across)


def _layer_seconds(run: Run, layout: Layout, work: Work) -> float:
    model, prompt, tail = run.model, run.prompt.tokens, run.completion_tokens
    ranks, tokens = layout.tp * layout.cp, work.tokens / layout.cp
    forwards = _forwards(run) + (run.recompute == "full")
    attention_forwards = forwards + (run.recompute == "selective" and run.trainer == MEGATRON)

    active = model.attention_parameters + model.experts_per_token * model.mlp_parameters
    mlps = model.experts / layout.ep if model.experts else 1 / layout.tp
    held = model.attention_parameters / layout.tp + mlps * model.mlp_parameters
    reading = BF16 * held / (run.rates.memory_gbytes * 1e9)  # with few tokens for each weight, this takes longer
    linear = max(_compute(run, 2 * active * work.tokens / ranks), reading) * (forwards + _backward(run))
    pairs = prompt**2 / 2 + work.samples * tail * (prompt + tail / 2)
    attention = _compute(run, 4 * model.q_width * pairs / ranks) * (attention_forwards + _ATTENTION_BACKWARD)

    sent = heads_sent(layout.cp, model.heads // layout.tp, model.kv_heads // layout.tp, ulysses_size(run, layout))
    traded, passed_on = (BF16 * tokens * model.head_size * heads for heads in sent)
    ring = passed_on * (attention_forwards + 3) / _link(run, ranks)  # backward also passes on fp32 gradients
    hidden = BF16 * tokens * model.width
    gathered = (2 if model.experts else 4) * hidden * (layout.tp - 1) / layout.tp
    routed = 2 * model.experts_per_token * hidden / layout.tp * (layout.ep - 1) / layout.ep
    in_node = traded * (attention_forwards + 1) + (gathered + routed) * (forwards + 1)
    return linear + max(attention, ring) + in_node / _link(run, 1)  # only the ring overlaps with compute


def _tower_seconds(run: Run, layout: Layout) -> float:
    tower, prompt = run.prompt.tower, run.prompt
    if tower is None:
        return 0.0
    pairs = ceil(prompt.pairs / (layout.tp * layout.cp)) if run.packed else prompt.pairs
    per_patch = tower.depth * (2 * tower.block_parameters + 4 * tower.width * prompt.pair_patches)
    recomputations = 2 if run.packed else 1  # of a chunk, and of each block inside it
    passes = _forwards(run) + run.train_tower * (recomputations + _backward(run))
    return _compute(run, pairs * prompt.pair_patches * per_patch) * passes


def _head_seconds(run: Run, layout: Layout, work: Work) -> float:
    rows = work.tokens if run.trainer == MEGATRON and not run.packed else work.samples * run.completion_tokens
    flops = 2 * run.model.embedding_parameters * rows / (layout.tp * layout.cp)
    return _compute(run, flops) * (_forwards(run) + run.packed + _backward(run))


def _update_seconds(run: Run, layout: Layout) -> float:
    """Megatron reduces the gradients and gathers the weights once a step."""
    share, span = megatron_share(run, layout, 0), run.gpus // layout.pp
    sent = (FP32 + BF16) * (share.trained - share.optimized)
    to_host = (FP32 + BF16) * share.optimized * run.offload
    return sent / _link(run, span, max(1, run.gpus_per_node // layout.tp)) + to_host / (run.rates.cpu_gbytes * 1e9)


def _with_fsdp_traffic(run: Run, layout: Layout, work: Work, compute: float) -> float:
    """FSDP2 gathers every weight for each pass while the layer before runs. Offloaded checkpoints wait their turn."""
    gradients = fsdp2_trained(run) * (BF16 if run.lora_rank else FP32)
    sent = (BF16 * run.model.parameters * (_forwards(run) + 1) + gradients) * (run.gpus - 1) / run.gpus
    offloaded = 2 * BF16 * run.model.layers * run.model.width * work.tokens / layout.cp * run.offloads_checkpoints
    return max(compute, sent / _link(run, run.gpus, run.gpus_per_node)) + offloaded / (run.rates.cpu_gbytes * 1e9)

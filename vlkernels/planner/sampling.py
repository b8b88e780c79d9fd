"""Decoding a generation's samples: how many run at once, and the bytes and time of their steps.

It is done by vlkernels' sampler, by an engine, or without both by Transformers' `generate`. No sample stops early.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from vlkernels.layout.rules import decode_tile_members
from vlkernels.memory.checkpoint_levels import default_budget
from vlkernels.memory.footprint import token_bytes
from vlkernels.memory.sampling import (
    MAX_SEQUENCES,
    PAGE_SIZE,
    SPARE_PAGES,
    BatchFootprint,
    CacheDemand,
    own_page_count,
    sequence_bytes,
)
from vlkernels.planner import fsdp2_memory
from vlkernels.planner.activations import feature_levels
from vlkernels.planner.checkpointing import transformers_sizing
from vlkernels.planner.layouts import RankLayout, prompt_work
from vlkernels.planner.memory_use import MemoryUse
from vlkernels.planner.rollout_memory import command_engine_tp
from vlkernels.planner.run import BF16, FP32, RunSpec
from vlkernels.planner.step_time import spread_seconds
from vlkernels.planner.weights import frozen_bytes, fsdp2_decoder_trained, stored_bytes

# The kernels of one layer's step, without LoRA and with it. The first pair is traced, and the engine's is assumed.
_FUSED_OPS, _UNFUSED_OPS, _ENGINE_OPS = (17, 21), (45, 90), (9, 16)
_OTHER_OPS = 97  # of a step: its plan, the embedding and the head


class SamplerBatch(NamedTuple):
    """What one sampler holds: a rank, or the `tp` ranks of an engine together."""

    sequences: int  # that run at once
    cache_bytes: float  # on each of its GPUs
    tp: int = 1
    holds_weights: bool = True  # or FSDP2 gathers them for every step


class Decoding(NamedTuple):
    """All the decoding steps of a generation, on one GPU."""

    bytes: float
    ops: float
    seconds: float


def gathered_weights_bytes(run: RunSpec, layout: RankLayout) -> float:
    """Size FSDP2's copy of the whole model, which stays gathered while the batch is decoded."""
    adapters = fsdp2_decoder_trained(run, run.model.layers) if run.lora_rank else 0
    return 0 if layout.ddp else BF16 * (run.model.parameters + adapters)


def sampler_batch(run: RunSpec, layout: RankLayout, held: float | None) -> SamplerBatch:
    """Size the batch as the sampler would. `held` is the bytes of kept prompts, or None if it prefills for itself."""
    if run.uses_engine:
        tp = command_engine_tp(run)
        room = (run.engine_bytes or run.usable_bytes) - frozen_bytes(run) / tp
        return SamplerBatch(_sequences_within(run, tp * _rank_samples(run), room / _token_bytes(run, tp)), room, tp)
    work = prompt_work(run)
    free = run.gpu_bytes - sum(fsdp2_memory.resident(run, layout, work, 0))
    if not run.packed:
        sequences = max(1, min(_rank_samples(run), int(free / _token_bytes(run, 1) / run.sample_tokens)))
        return SamplerBatch(sequences, sequences * run.sample_tokens * _token_bytes(run, 1), holds_weights=layout.ddp)

    room = default_budget(free - (held or 0))
    if held is None:
        room -= replace(transformers_sizing(run, layout), fixed=0).of(ceil(work.tokens / layout.cp), 1).working
    footprint, weights = _footprint(run, layout), gathered_weights_bytes(run, layout)
    holds_weights = layout.ddp or weights + footprint.least_bytes <= room
    rows, pages = footprint.sizes_within(room - holds_weights * weights, MAX_SEQUENCES)
    sequences = rows if pages == footprint.demand.all_pages else _sequences_within(run, rows, pages * PAGE_SIZE)
    return SamplerBatch(sequences, pages * footprint.page_bytes, holds_weights=holds_weights)


def sampling_moment(run: RunSpec, layout: RankLayout, batch: SamplerBatch | None, prefills: bool) -> MemoryUse:
    """Size the sampler beside the trainer's state. Without a `batch` it has the least room in which it can run."""
    model, resident = run.model, fsdp2_memory.resident(run, layout, prompt_work(run), 0)
    gathered = gathered_weights_bytes(run, layout)
    if not (layout.ddp or (batch and batch.holds_weights)):
        gathered = fsdp2_memory.forward_gathered_bytes(run)
    cache = batch.cache_bytes if batch else _token_bytes(run, 1) * run.sample_tokens
    states = FP32 * model.state_values * (batch.sequences if batch else 1)
    column = prefills * BF16 * run.prompt.tokens / layout.cp  # at the end of a prompt's pass
    features = column * model.width * max(0, feature_levels(run) - 1) * run.has_media
    layer = column * (3 * model.width + 3 * model.q_width + 3 * model.kv_width)
    return resident._replace(weights=resident.weights + gathered, tower=features, decoder=layer, engine=cache + states)


def decoding_of(run: RunSpec, batch: SamplerBatch) -> Decoding:
    """A step takes the longer of its bytes and its FLOPs, and then a little for each kernel."""
    model, rates, steps = run.model, run.rates, run.loss_tokens - run.turns  # a turn's first token needs none
    per_layer = _ENGINE_OPS if run.uses_engine else _FUSED_OPS if run.fused else _UNFUSED_OPS
    ops = _OTHER_OPS + model.layers * per_layer[bool(run.lora_rank)]
    is_graphed = batch.holds_weights and (run.packed or run.uses_engine)
    launches = 1e-6 * ops * (rates.op_microseconds if is_graphed else rates.eager_op_microseconds)
    # FSDP2 copies a shard into a buffer, which the all-gather fills, and then copies the weights out of that.
    copied = 0 if batch.holds_weights else (3 + 2 / run.gpus) * BF16 * model.layers_parameters
    gather = spread_seconds(run, BF16 * model.parameters)

    moved = count = seconds = 0.0
    for sequences, times in _rounds(batch.tp * _rank_samples(run), batch.sequences):
        size = _step_bytes(run, sequences, batch.tp) + copied
        busy = max(size / (rates.memory_gbytes * 1e9), _step_flops(run, sequences) / batch.tp / (rates.tflops * 1e12))
        step = busy + launches if is_graphed else max(busy, launches, 0 if batch.holds_weights else gather)
        moved, count, seconds = moved + times * size, count + times * ops, seconds + times * step
    needs_weights = run.uses_engine or batch.holds_weights  # an engine gets the new ones, and FSDP2 gathers once
    return Decoding(steps * moved, steps * count, steps * seconds + needs_weights * gather)


def _rank_samples(run: RunSpec) -> int:
    """Count the samples that one GPU decodes. An engine on other GPUs is taken to have as many as the trainer."""
    return ceil(run.generation_samples / run.gpus)


def _token_bytes(run: RunSpec, tp: int) -> float:
    model = run.model
    return max(1, 2 * BF16 * model.attention_layers * model.head_size * max(1, model.kv_heads // tp))


def _footprint(run: RunSpec, layout: RankLayout) -> BatchFootprint:
    samples, prompt = _rank_samples(run), ceil(run.video_prompt_tokens / PAGE_SIZE)
    own = own_page_count(run.prompt.tokens, run.tail_tokens)
    pages = ceil(samples / run.video_samples) * prompt + samples * own
    demand = CacheDemand(samples, SPARE_PAGES + pages, SPARE_PAGES + prompt + own)
    each = sequence_bytes(run.model.vocabulary, run.model.state_values)
    return BatchFootprint(demand, token_bytes(transformers_sizing(run, layout)), each)


def _sequences_within(run: RunSpec, most: int, tokens: float) -> int:
    """Count the sequences that a cache of so many tokens holds, with each video's prompts stored once."""
    videos, rest = divmod(max(0, tokens), run.video_prompt_tokens + run.video_samples * run.tail_tokens)
    held = videos * run.video_samples + max(0, rest - run.video_prompt_tokens) // run.tail_tokens
    return int(max(1, min(most, MAX_SEQUENCES, held)))


def _rounds(samples: int, at_once: int) -> Iterator[tuple[int, int]]:
    """Yield the size of a batch, and how many such are decoded in turn."""
    full, rest = divmod(samples, at_once)
    yield from ((size, times) for size, times in ((at_once, full), (rest, 1)) if size and times)


def _step_bytes(run: RunSpec, sequences: int, tp: int) -> float:
    """Count what the mean step reads and writes: weights, keys and values, recurrent states and activations."""
    model = run.model
    unused = model.experts * (1 - model.experts_per_token / max(1, model.experts)) ** sequences
    weights = stored_bytes(run, model.layers_parameters - model.layers * unused * model.mlp_parameters)
    weights += BF16 * (model.embedding_parameters + bool(run.lora_rank) * fsdp2_decoder_trained(run, model.layers))

    prompt_reads = sequences
    if run.uses_our_sampler:  # the samples of one video read its keys together, a tile of them at a time
        members = decode_tile_members(model.heads, model.kv_heads)
        prompt_reads = sum(times * ceil(size / members) for size, times in _rounds(sequences, run.video_samples))
    keys = (prompt_reads * run.prompt.tokens + sequences * run.tail_tokens / 2) * _token_bytes(run, tp)
    passed = 20 * model.width + 8 * (model.q_width + model.kv_width + model.active_mlp_width)
    activations = BF16 * (model.layers * passed + model.vocabulary)
    activations += 5 * FP32 * model.state_values  # it is decayed, read and added to
    return (weights + sequences * activations) / tp + keys


def _step_flops(run: RunSpec, sequences: int) -> float:
    model = run.model
    idle = model.layers * max(0, model.experts - model.experts_per_token) * model.mlp_parameters
    attention = 2 * model.attention_layers * model.q_width * (run.prompt.tokens + run.tail_tokens / 2)
    return 2 * sequences * (model.layers_parameters - idle + model.embedding_parameters + attention)

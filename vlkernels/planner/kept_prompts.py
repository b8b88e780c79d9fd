"""One pass over a generation's prompts for its rollout and its first update: whether it fits, and its memory."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from vlkernels.memory.checkpoint_levels import OFF, CheckpointedLayers, default_budget
from vlkernels.memory.kept_prompts import KeptFootprint, PassSize, Room
from vlkernels.memory.sampling import MAX_SEQUENCES
from vlkernels.planner import fsdp2_memory
from vlkernels.planner.activations import tower_activations
from vlkernels.planner.checkpointing import KeptLayers, chosen_within, transformers_sizing
from vlkernels.planner.layouts import RankLayout, RankWork, prompt_work, videos_of
from vlkernels.planner.memory_use import MemoryUse
from vlkernels.planner.prompt_size import PromptSize
from vlkernels.planner.run import BF16, RunSpec
from vlkernels.planner.sampling import SamplerBatch, gathered_weights_bytes, sampler_batch, sampling_moment
from vlkernels.planner.transformers_layers import LayerActivations


class KeptPlan(NamedTuple):
    """The runtime's choices for one CP group."""

    prompt_layers: KeptLayers
    wave: RankWork  # the largest; its `per_step` counts the waves of the first step
    wave_layers: KeptLayers
    batch: SamplerBatch | None = None  # None for the smallest that can run


def kept_plan(run: RunSpec, layout: RankLayout) -> KeptPlan | None:
    """Choose as the trainer would, or return None if it runs the prompts again for the update."""
    if not (run.trainer.keeps_prompts and run.uses_our_sampler and run.turns == 1 and run.budget != OFF):
        return None
    free = run.gpu_bytes - sum(fsdp2_memory.resident(run, layout, prompt_work(run), 0))
    budget = run.budget if isinstance(run.budget, int) else default_budget(free)
    footprint, passes, offload = _footprint(run, layout), _passes(run, layout), run.offloads_checkpoints
    if not footprint.fits(passes, budget):
        return None
    sizes = footprint.prompt_bytes(passes)
    prompt = chosen_within(budget, sizes, offload)._replace(min_budget=sizes.peak(2 * run.model.layers, offload))
    assert prompt.level is not None
    held = footprint.held_bytes(passes, prompt.level)
    wave = _wave(run, layout, footprint.max_wave_tokens(budget, held))
    plan = KeptPlan(prompt, wave, chosen_within(budget, footprint.wave_bytes(wave.tokens, held), offload))
    return plan._replace(batch=sampler_batch(run, layout, sum(_held(run, layout, plan))))


def leanest(run: RunSpec, layout: RankLayout, plan: KeptPlan) -> KeptPlan:
    """Return the choices under the smallest budget that keeps the prompts."""
    layers, offload = run.model.layers, run.offloads_checkpoints
    prompt = plan.prompt_layers._replace(choice=CheckpointedLayers.at(2 * layers, layers, offload))
    wave = _wave(run, layout, _footprint(run, layout).least_wave_tokens(run.video_prompt_tokens))
    return KeptPlan(prompt, wave, plan.wave_layers._replace(choice=CheckpointedLayers.at(layers, layers, offload)))


def kept_moments(run: RunSpec, layout: RankLayout, plan: KeptPlan) -> Iterator[MemoryUse]:
    """Yield each candidate for the peak: during sampling, a wave, and the last prompt's backward pass."""
    (layers, tower, keys), videos = _held(run, layout, plan), videos_of(run, layout)
    _, sums = _footprint(run, layout).kept_bytes(_passes(run, layout))

    def beside(moment: MemoryUse, decoder: float, features: float) -> MemoryUse:
        return moment._replace(decoder=moment.decoder + decoder, tower=moment.tower + features)

    yield beside(sampling_moment(run, layout, plan.batch, prefills=False), layers + keys, tower)

    # The first wave's backward pass allocates the sums of the keys' gradients as it frees its own activations.
    text, is_later = replace(run, prompt=PromptSize(run.prompt.tokens)), plan.wave.per_step > 1
    queries = (layout.cp > 1) * plan.wave.tokens * run.model.q_width * 5 * BF16  # all of them, and their gradients
    wave = plan.wave._replace(per_step=1 + is_later)
    for moment in fsdp2_memory.moments(text, layout, wave, 0, plan.wave_layers):
        yield beside(moment, layers + keys + is_later * sums + queries, tower)
    at_end = LayerActivations(text, layout, wave, plan.wave_layers).backward(0).in_mixer
    yield beside(fsdp2_memory.resident(run, layout, wave, 0), layers + keys + sums + queries + at_end, tower)

    others = (videos - 1) / videos
    for moment in fsdp2_memory.moments(run, layout, prompt_work(run)._replace(per_step=2), 0, plan.prompt_layers):
        yield beside(moment, others * layers + sums, others * tower)


def _held(run: RunSpec, layout: RankLayout, plan: KeptPlan) -> tuple[float, float, float]:
    """Size what all the passes hold between forward and backward: in the layers, in the tower, and as keys."""
    work, videos, model = prompt_work(run), videos_of(run, layout), run.model
    layers = videos * LayerActivations(run, layout, work, plan.prompt_layers).kept_in_all()
    keys, _ = _footprint(run, layout).kept_bytes(_passes(run, layout))
    if layout.cp == 1 and model.attention_layers:  # a layer without a checkpoint has saved the same tensors
        keys *= model.attending(plan.prompt_layers.choice.recomputed) / model.attention_layers
    return layers, videos * tower_activations(run, layout, work).kept, keys


def _footprint(run: RunSpec, layout: RankLayout) -> KeptFootprint:
    samples = min(run.generation_samples // layout.dp, MAX_SEQUENCES * layout.cp)
    room = Room(run.completion_tokens, run.completion_tokens * samples)
    sizing, ends = transformers_sizing(run, layout), run.model.vocabulary + run.model.state_values
    return KeptFootprint(sizing, room, ends, gathered_weights_bytes(run, layout), run.offloads_checkpoints)


def _passes(run: RunSpec, layout: RankLayout) -> list[PassSize]:
    return [PassSize(run.video_prompt_tokens, run.prompts_per_video)] * videos_of(run, layout)


def _wave(run: RunSpec, layout: RankLayout, max_tokens: int) -> RankWork:
    in_step = run.global_batch // layout.dp
    samples = max(1, min(in_step, max_tokens // run.completion_tokens))
    tokens = samples * run.completion_tokens
    return RankWork(samples, tokens, tokens, ceil(in_step / samples))

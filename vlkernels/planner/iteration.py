"""An estimate of a whole iteration's time: one generation's videos, prefill and sampling, and all its updates."""

from dataclasses import replace
from math import ceil, prod
from typing import NamedTuple

from vlkernels.memory.checkpoint_levels import CheckpointedLayers
from vlkernels.planner.checkpointing import KeptLayers
from vlkernels.planner.kept_prompts import KeptPlan
from vlkernels.planner.layouts import RankLayout, prompt_work, videos_of, work_of
from vlkernels.planner.run import RunSpec
from vlkernels.planner.sampling import Decoding, decoding_of, sampler_batch
from vlkernels.planner.step_time import Passes, forward_passes, pack_seconds, reduction_seconds, step_seconds

_FILE_FPS, _720P = 30, (720, 1280)  # assumed of a file
_FRAMES_FROM_A_KEY = 30  # decoded to reach a frame, on average, with a keyframe every 2 s
_NO_CHECKPOINTS = KeptLayers(CheckpointedLayers(0, 0, 0))
_ONE_GPU = RankLayout(1, 1, 1, 1, 1, ddp=True)


class IterationSeconds(NamedTuple):
    video: float  # of waiting for files to be decoded
    prefill: float  # the tower's and the prompts' forward pass before sampling
    sampling: float
    update: float  # with any passes of the old policy and the reference


def iteration_seconds(
    run: RunSpec, layout: RankLayout, checkpoints: KeptLayers, kept: KeptPlan | None
) -> IterationSeconds:
    """`checkpoints` are those of a pack."""
    sampling = decoding(run, layout, kept).seconds
    on_gpu = _prefill_seconds(run, layout), sampling, _update_seconds(run, layout, checkpoints, kept)
    hidden = sum(on_gpu) if run.packed and run.trainer.decodes_ahead else 0
    return IterationSeconds(max(0, _video_seconds(run, layout) - hidden), *on_gpu)


def decoding(run: RunSpec, layout: RankLayout, kept: KeptPlan | None) -> Decoding:
    return decoding_of(run, kept.batch if kept and kept.batch else sampler_batch(run, layout, None))


def _video_seconds(run: RunSpec, layout: RankLayout) -> float:
    """Without vlkernels each sample's file is decoded."""
    prompt = run.prompt
    frames = prompt.frames * max(1, min(_FRAMES_FROM_A_KEY, _FILE_FPS / prompt.fps)) * prod(prompt.source or _720P)
    frames += prompt.images * prod(prompt.image_source or _720P)
    sharers = layout.dp if run.trainer.decodes_on_each_rank else run.gpus
    files = ceil(run.generation_samples / sharers / (run.video_samples if run.packed else 1))
    return files * frames / prod(_720P) / run.rates.video_fps


def _prefill_seconds(run: RunSpec, layout: RankLayout) -> float:
    """An engine runs a prompt once for its samples, and `generate` once for each. Later turns add their own input."""
    work, passes = prompt_work(run), Passes(1, backward=False)
    if run.uses_our_sampler:
        first = videos_of(run, layout) * pack_seconds(run, layout, work, _NO_CHECKPOINTS, passes)
    else:
        prompts = run.generation_samples / run.gpus / (run.video_samples if run.uses_engine else 1)
        first = prompts * pack_seconds(run, _ONE_GPU, work, _NO_CHECKPOINTS, passes)
    if run.turns == 1:
        return first
    tails = work._replace(samples=1, tokens=run.tail_tokens)
    given = (1 - run.loss_tokens / run.tail_tokens) * pack_seconds(run, _ONE_GPU, tails, _NO_CHECKPOINTS, passes)
    return first + given * run.generation_samples / run.gpus


def _update_seconds(run: RunSpec, layout: RankLayout, checkpoints: KeptLayers, kept: KeptPlan | None) -> float:
    steps = run.steps_per_generation
    if run.trainer.on_megatron:
        return steps * step_seconds(run, layout, checkpoints)

    # The old policy and the reference read the whole generation, before it is shuffled into steps.
    work, whole = work_of(run, layout), work_of(replace(run, steps_per_generation=1), layout)

    def scoring(passes: Passes) -> float:
        return steps * whole.per_step * pack_seconds(run, layout, whole, checkpoints, passes)

    forward, training = Passes(1, backward=False, encodes=False), Passes(1, encodes=False)
    has_reference = run.beta > 0
    has_old_pass = forward_passes(run) > 1 + has_reference
    seconds = steps * reduction_seconds(run, layout) + has_reference * scoring(forward)
    seconds += (steps - bool(kept)) * work.per_step * pack_seconds(run, layout, work, checkpoints, training)
    if kept is None:
        tower = 0 if run.uses_our_sampler else scoring(forward._replace(encodes=True)) - scoring(forward)
        return seconds + tower + has_old_pass * scoring(forward)

    waves = run.global_batch / layout.dp / kept.wave.samples  # the last may be a part of one
    seconds += has_old_pass * steps * waves * pack_seconds(run, layout, kept.wave, kept.wave_layers, forward)
    seconds += waves * pack_seconds(run, layout, kept.wave, kept.wave_layers, training)
    backward = pack_seconds(run, layout, prompt_work(run), kept.prompt_layers, Passes(0, encodes=False))
    return seconds + videos_of(run, layout) * backward

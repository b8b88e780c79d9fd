"""A planned iteration of the TRL trainer on meta tensors: the calls that it makes, without TRL's own loop.

The first rank runs the real sampler, kept prompts, waves and packs, within the default budget of a GPU whose free
memory is what the live tensors leave. The frames are decoded already.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

import vlkernels as vlk
from instruments.fsdp2_runs import prepared
from instruments.meter import Meter
from instruments.planned_runs import planned_samples
from instruments.rollout_traces import StepMeter, counting_steps
from vlkernels.backends.protocol import LogprobOptions
from vlkernels.generation import sampling
from vlkernels.generation.shared_prompts import SharedPrompts
from vlkernels.memory.checkpoint_levels import default_budget
from vlkernels.memory.kept_prompts import Room
from vlkernels.memory.sampling import MAX_SEQUENCES
from vlkernels.packing.architecture import PairSeconds
from vlkernels.packing.clips import Clip
from vlkernels.packing.encoded import Features
from vlkernels.packing.prompt import Prompt
from vlkernels.packing.sample import Sample
from vlkernels.planner.layouts import RankLayout
from vlkernels.planner.run import GIB, RunSpec
from vlkernels.runtime.checkpoint_policy import Budget
from vlkernels.training.cutting import cut_packs
from vlkernels.training.encoded_frames import EncodedFrames
from vlkernels.training.logprobs import score, score_plan
from vlkernels.training.waves import Waves

_CPU_BYTES = 128 * GIB  # for each rank's offloaded checkpoints


class IterationTrace(NamedTuple):
    flops: int  # of the tower and of all passes, without the decoding steps
    step_bytes: int  # that the decoding steps read and write
    step_ops: int  # of all of them
    peak: int
    kept: bool  # whether one pass over the prompts served the rollout and the update


def trace_iteration(run: RunSpec, layout: RankLayout) -> IterationTrace:
    assert run.steps_per_generation == 1 and run.turns == 1 and not run.has_reference_model
    prompts = _prompts(run, run.global_batch // layout.dp // run.video_samples)
    answers = [np.full(run.completion_tokens, 2 + index) for index in range(run.group)]
    samples = [Sample.of_completion(prompt, ids) for prompt in prompts for ids in answers]
    room = Room(run.completion_tokens, run.completion_tokens * min(len(samples), MAX_SEQUENCES * layout.cp))
    with prepared(run, layout) as (model, optimizer):
        gc.collect()
        with StepMeter() as meter, meter.following_resizes(), _on_a_gpu(run, meter), EncodedFrames().serving(model):
            meter.counts_traffic = False
            for tensor in (*model.parameters(), *model.buffers()):
                meter.track(tensor)
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
            optimizer.zero_grad()

            shared = SharedPrompts(model, prompts, room)
            kept = shared if shared.open(if_they_fit_on=[]) else None
            with counting_steps(model, meter) as steps, patch.object(sampling, "_read_prompts") as read:
                read.return_value = prompts, kept
                vlk.sample_groups(model, prompts, run.group, run.completion_tokens, stop_tokens=[], seed=0)
            if run.beta:
                with torch.no_grad(), model.disable_adapter():
                    score_plan(model, Waves().planned(model, cut_packs(model, samples)), 1.0, False)
            _update(model, samples, kept)
            optimizer.step()
    return IterationTrace(meter.flops, steps.step_bytes, steps.steps * steps.step_ops, meter.peak, kept is not None)


def _prompts(run: RunSpec, videos: int) -> list[Prompt]:
    """Videos differ in their digests, and a video's questions in the text after it."""
    (sample,) = planned_samples(run, 1)
    first, prompts = sample.prompt, []
    length, numbers = sample.scored[0], count()

    def other(clip: Clip) -> Clip:
        number = next(numbers)
        return Clip(clip.grid, clip.pixels.new_full((1, 1), number).expand_as(clip.pixels), b"%d" % number)

    for _ in range(videos):
        clips = [[other(clip) for clip in kind] for kind in (first.images, first.videos)]
        for question in range(run.prompts_per_video):
            ids = first.ids[:length].copy()
            ids[-20:] += question * (first.types[length - 20 : length] == 0) * (ids[-20:] < 256)
            prompts.append(Prompt(ids, first.types[:length], *clips, seconds=[PairSeconds(1.0)] * len(first.videos)))
    return prompts


def _update(model: Any, samples: list[Sample], kept: SharedPrompts | None) -> None:
    """As the trainer's, with one sample in each micro-batch and the log-probs' sum for a loss."""
    rows = [[row] for row in range(len(samples))]
    if kept:
        plan = Waves(kept=kept).whole_plan(model, samples, rows)
    else:
        plan = Waves().planned(model, cut_packs(model, samples, rows, rescore=True))
    for pack in plan.packs:
        if plan.waves:
            options = LogprobOptions(1.0, entropy=True)
            plan.waves.train(model, pack, options, lambda _, output: output.sum(), torch.Tensor.backward)
        else:
            score(model, pack, 1.0, entropy=True).sum().backward()


@contextmanager
def _on_a_gpu(run: RunSpec, meter: Meter) -> Iterator[None]:
    def measured(*_: object) -> Budget:
        return Budget(default_budget(run.gpu_bytes - meter.live), _CPU_BYTES, False)

    def moved(features: Features, device: Any, copy: bool = False) -> Features:
        """They have no values to copy, and take no memory on the CPU."""
        if device != "cpu":
            return to(features, device, copy)
        levels = (torch.zeros((), dtype=level.dtype).expand(level.shape) for level in features.levels)
        return replace(features, levels=tuple(levels))

    to = Features.to
    with patch.object(Budget, "of", measured), patch.object(Features, "to", moved):
        yield

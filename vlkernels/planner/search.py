"""A layout's peak, which layout is best, and how much one can take."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import inf
from types import ModuleType
from typing import NamedTuple

from vlkernels.memory.checkpoint_levels import AUTO, default_budget
from vlkernels.planner import fsdp2_memory, megatron_memory
from vlkernels.planner.checkpointing import KeptLayers, checkpoints_by_flags, checkpoints_within
from vlkernels.planner.iteration import IterationSeconds, iteration_seconds
from vlkernels.planner.kept_prompts import KeptPlan, kept_moments, kept_plan, leanest
from vlkernels.planner.layouts import RankLayout, valid_layouts, work_of
from vlkernels.planner.memory_use import MemoryUse
from vlkernels.planner.run import RunSpec
from vlkernels.planner.sampling import sampler_batch, sampling_moment
from vlkernels.planner.step_time import step_seconds

_MAX_SECANTS = 6


class Peak(NamedTuple):
    parts: MemoryUse  # what the fullest GPU holds at its fullest moment
    checkpoints: KeptLayers  # of a pack on the first stage, with the largest `min_budget` of any
    excess: float  # bytes by which it is too large for the GPU, or the pack for a given budget
    kept: KeptPlan | None = None  # if one pass over the prompts serves the rollout and the first update

    @property
    def first_checkpoints(self) -> KeptLayers:
        """Of the prompts, in a generation's first step."""
        return self.kept.prompt_layers if self.kept else self.checkpoints


def peak_of(run: RunSpec, layout: RankLayout, filled: bool = False, rollout: bool = True) -> Peak:
    """Find what the run needs; or, `filled`, what it takes once the budget and the sampler have spent spare memory.

    Without `rollout` that is for the packs of the update alone.
    """
    moments, checkpoints = _pack_moments(run, layout, filled)
    kept = kept_plan(run, layout) if rollout else None
    if rollout:
        moments += _rollout(run, layout, filled and kept is None)
    fullest = max(moments, key=sum)
    if kept:
        is_spent = filled or run.budget != AUTO
        beside = max(kept_moments(run, layout, kept if is_spent else leanest(run, layout, kept)), key=sum)
        if run.steps_per_generation > 1:  # the later steps run packs
            fullest = max(fullest, beside, key=sum) if is_spent else fullest
        else:  # on a smaller GPU the runtime would find that they do not fit, and run packs
            fullest = beside if is_spent else min(fullest, beside, key=sum)
            checkpoints = checkpoints._replace(min_budget=min(checkpoints.min_budget, kept.prompt_layers.min_budget))
    parts = fullest._replace(engine=run.awake_engine_bytes) if run.awake_engine_bytes else fullest
    over_budget = checkpoints.min_budget - run.budget if isinstance(run.budget, int) else -inf
    return Peak(parts, checkpoints, max(sum(parts) - run.usable_bytes, over_budget), kept)


def _pack_moments(run: RunSpec, layout: RankLayout, filled: bool) -> tuple[list[MemoryUse], KeptLayers]:
    """The first stage has the tower and the most packs in flight, and the last one has the head."""
    memory, work = _memory_of(run), work_of(run, layout)
    moments: list[MemoryUse] = []
    stages = []
    for stage in sorted({0, layout.pp - 1}):
        if isinstance(run.budget, int):
            checkpoints = checkpoints_within(run.budget, run, layout, work, stage)
        elif filled and run.budget == AUTO:
            free = run.gpu_bytes - run.awake_engine_bytes - sum(memory.resident(run, layout, work, stage))
            checkpoints = checkpoints_within(max(0, default_budget(free)) / layout.pp, run, layout, work, stage)
        else:
            checkpoints = checkpoints_by_flags(run, layout)
        stages.append(checkpoints)
        moments += memory.moments(run, layout, work, stage, checkpoints)
    return moments, stages[0]._replace(min_budget=max(one.min_budget for one in stages))


def resident_bytes(run: RunSpec, layout: RankLayout) -> float:
    """Return a quick lower bound on the peak."""
    return sum(_memory_of(run).resident(run, layout, work_of(run, layout), 0))


def _memory_of(run: RunSpec) -> ModuleType:
    return megatron_memory if run.trainer.on_megatron else fsdp2_memory


def _rollout(run: RunSpec, layout: RankLayout, filled: bool) -> Iterator[MemoryUse]:
    if run.engine_sleeps:
        for stage in {0, layout.pp - 1}:
            yield _memory_of(run).resident(run, layout, work_of(run, layout), stage)._replace(engine=run.engine_bytes)
    elif not run.uses_engine:
        yield sampling_moment(run, layout, sampler_batch(run, layout, None) if filled else None, prefills=True)


def excess(run: RunSpec, layouts: list[RankLayout]) -> float:
    """Return the bytes by which the smallest of the layouts is too large; at most 0 if one fits."""
    return min(peak_of(run, layout).excess for layout in layouts)


def preference(seconds: float, excess: float) -> tuple[bool, float, float]:
    """Make a sort key that puts the layouts that fit first, by speed, and then the others, by size."""
    return (True, excess, 0.0) if excess > 0 else (False, round(seconds, 6), excess)


def in_use(run: RunSpec, layout: RankLayout, needed: Peak) -> Peak:
    """Spend the spare memory, but not where a layout does not fit: how much it can offload depends on the machine."""
    spends = run.budget == AUTO or run.uses_our_sampler
    return peak_of(run, layout, filled=True) if spends and needed.excess <= 0 else needed


def seconds_of(run: RunSpec, layout: RankLayout, used: Peak) -> IterationSeconds:
    return iteration_seconds(run, layout, used.checkpoints, used.kept)


def best_fit(run: RunSpec, given: dict[str, int]) -> RankLayout | None:
    layouts = (layout for layout in valid_layouts(run, **given) if resident_bytes(run, layout) < run.usable_bytes)
    peaks = ((layout, peak_of(run, layout)) for layout in layouts)
    keys = {
        layout: preference(sum(seconds_of(run, layout, in_use(run, layout, peak))), peak.excess)
        for layout, peak in peaks
        if peak.excess <= 0
    }
    return min(keys, key=keys.__getitem__, default=None)


def largest(limit: int, excess_at: Callable[[int], float], first: int = 1) -> int:
    """Find the last number up to `limit` at which a rising function is at most 0, or return 0. It tries `first` first.

    Memory is nearly linear in the tokens, so secants through the last two tries need few of them. Under a budget it
    rises in steps, along which they would creep, so bisection takes over.
    """
    low, high, guess, last, secants = 0, limit + 1, min(first, limit), None, _MAX_SECANTS
    while high - low > 1:
        tried, value = guess, excess_at(guess)
        low, high = (tried, high) if value <= 0 else (low, tried)
        slope = (value - last[1]) / (tried - last[0]) if last else 0
        if last is None:
            guess = limit if value <= 0 else 1
        elif secants and slope > 0 and low - 1 < (root := tried - value / slope) < high:
            guess, secants = min(max(int(root), low + 1), high - 1), secants - 1
        else:
            guess = (low + high) // 2
        last = tried, value
    return low


@dataclass(frozen=True)
class Estimate:
    needed: Peak
    used: Peak  # once the default budget has spent the spare memory
    seconds: float  # of a step by itself
    iteration: IterationSeconds
    max_frames: int | None  # None without a video

    @property
    def parts(self) -> MemoryUse:
        return self.needed.parts

    @property
    def fits(self) -> bool:
        return self.needed.excess <= 0


class Estimator:
    """Estimates one run's layouts. The run's longer and shorter variants are made once, for all of them."""

    def __init__(self, run: RunSpec) -> None:
        self.run = run
        self._pair = run.prompt.tower.pair if run.prompt.tower and run.prompt.frames else 0
        self._with_pairs = cache(lambda pairs: replace(run, prompt=run.prompt.with_frames(pairs * self._pair)))
        context = run.model.context
        self._max_pairs = self._pair and largest(context, lambda n: self._with_pairs(n).sample_tokens - context)

    def estimate(self, layout: RankLayout) -> Estimate:
        used = in_use(self.run, layout, needed := peak_of(self.run, layout))
        seconds = step_seconds(self.run, layout, used.checkpoints)
        iteration = seconds_of(self.run, layout, used)
        return Estimate(needed, used, seconds, iteration, self.max_frames([layout], needed.excess))

    def max_frames(self, layouts: list[RankLayout], present_excess: float) -> int | None:
        """Find the most frames of the present size that one of these layouts and the model's context hold."""
        present = self.run.prompt.pairs

        def excess_at(pairs: int) -> float:
            return present_excess if pairs == present else excess(self._with_pairs(pairs), layouts)

        return self._pair * largest(self._max_pairs, excess_at, present) if self._pair else None

"""A layout's peak, which layout is best, and how much one can take."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import inf
from types import ModuleType
from typing import NamedTuple

from vlkernels.memory.footprint import gathered_bytes
from vlkernels.memory.policy import AUTO, default_budget
from vlkernels.planner import fsdp2_memory, megatron_memory
from vlkernels.planner.checkpointing import Retention, as_flagged, within
from vlkernels.planner.engine import group_cache_bytes
from vlkernels.planner.layouts import Layout, Work, valid_layouts, work_of
from vlkernels.planner.parts import BF16, Parts
from vlkernels.planner.run import Run
from vlkernels.planner.step_time import step_seconds

_MOST_SECANTS = 6


class Peak(NamedTuple):
    parts: Parts  # what the fullest GPU holds at its fullest moment
    retention: Retention  # of the first stage, with the least budget of any
    over: float  # bytes by which it is too large for the GPU, or the pack for a given budget


def peak_of(run: Run, layout: Layout, filled: bool = False, rollout: bool = True) -> Peak:
    """What the run needs; or, `filled`, what it takes once the default budget has spent the spare memory.

    The first stage has the tower and the most packs in flight, and the last one has the head.
    """
    memory, work = _memory_of(run), work_of(run, layout)
    awake, flagged = run.engine_bytes * (not run.engine_sleeps), as_flagged(run, layout)
    moments: list[Parts] = []
    retentions = []
    for stage in (0, layout.pp - 1)[: layout.pp]:
        retention = flagged
        if isinstance(run.budget, int):
            retention = within(run.budget, run, layout, work, stage)
        elif filled and run.budget == AUTO:
            free = run.gpu_bytes - awake - sum(memory.resident(run, layout, work, stage))
            retention = within(max(0, default_budget(free)) / layout.pp, run, layout, work, stage)
        retentions.append(retention)
        moments += memory.moments(run, layout, work, stage, retention)
        if rollout and (run.engine_sleeps or run.trainer.samples_itself):
            moments += _rollout(run, layout, work, memory.resident(run, layout, work, stage))
    parts = max(moments, key=sum)
    parts, least = parts._replace(engine=awake) if awake else parts, max(one.least for one in retentions)
    over = max(sum(parts) - run.usable_bytes, least - run.budget if isinstance(run.budget, int) else -inf)
    return Peak(parts, retentions[0]._replace(least=least), over)


def resident_bytes(run: Run, layout: Layout) -> float:
    """A quick lower bound on the peak."""
    return sum(_memory_of(run).resident(run, layout, work_of(run, layout), 0))


def _memory_of(run: Run) -> ModuleType:
    return megatron_memory if run.trainer.on_megatron else fsdp2_memory


def _rollout(run: Run, layout: Layout, work: Work, resident: Parts) -> Iterator[Parts]:
    if run.engine_sleeps:
        yield resident._replace(engine=run.engine_bytes)
    elif not run.engine_share:  # `sample_group`, at the end of the prompt's pass
        model = run.model
        weights = resident.weights + gathered_bytes(model.layer_parameters, model.embedding_parameters, BF16, False)
        layer = BF16 * run.prompt.tokens / layout.cp * (3 * model.width + 3 * model.q_width + 3 * model.kv_width)
        yield resident._replace(weights=weights, decoder=layer, engine=group_cache_bytes(run, work.samples))


def excess(run: Run, layouts: list[Layout]) -> float:
    """Bytes by which the smallest of the layouts is too large; at most 0 if one fits."""
    return min(peak_of(run, layout).over for layout in layouts)


def preference(seconds: float, over: float) -> tuple[bool, float, float]:
    """A key that puts the layouts that fit first, by speed, and then the others, by size."""
    return (True, over, 0.0) if over > 0 else (False, round(seconds, 6), over)


def in_use(run: Run, layout: Layout, needed: Peak) -> Peak:
    """The default budget is left out where a layout does not fit: how much it could offload depends on the host."""
    return peak_of(run, layout, filled=True) if run.budget == AUTO and needed.over <= 0 else needed


def best_fit(run: Run, given: dict[str, int]) -> Layout | None:
    layouts = (layout for layout in valid_layouts(run, **given) if resident_bytes(run, layout) < run.usable_bytes)
    peaks = ((layout, peak_of(run, layout)) for layout in layouts)
    ranks = {
        layout: preference(step_seconds(run, layout, in_use(run, layout, peak).retention), peak.over)
        for layout, peak in peaks
        if peak.over <= 0
    }
    return min(ranks, key=ranks.__getitem__, default=None)


def largest(most: int, over: Callable[[int], float], first: int = 1) -> int:
    """The last number up to `most` at which a rising function is at most 0, or 0. `first` is tried first.

    Memory is nearly linear in the tokens, so secants through the last two tries need few of them. Under a budget it
    rises in steps, along which they would creep, so halving takes over.
    """
    low, high, guess, last = 0, most + 1, min(first, most), None
    secants = _MOST_SECANTS
    while high - low > 1:
        tried, value = guess, over(guess)
        low, high = (tried, high) if value <= 0 else (low, tried)
        if last is None:
            guess = most if value <= 0 else 1
        elif (
            (slope := (value - last[1]) / (tried - last[0])) > 0 and secants and low - 1 < tried - value / slope < high
        ):
            guess, secants = min(max(int(tried - value / slope), low + 1), high - 1), secants - 1
        else:
            guess = (low + high) // 2
        last = tried, value
    return low


@dataclass(frozen=True)
class Estimate:
    needed: Peak
    used: Peak
    seconds: float  # of a step
    most_frames: int | None  # None without a video

    @property
    def parts(self) -> Parts:
        return self.needed.parts

    @property
    def fits(self) -> bool:
        return self.needed.over <= 0


class Estimator:
    """Of one run. Its longer and shorter variants are made once, for all the layouts."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._pair = run.prompt.tower.pair if run.prompt.tower and run.prompt.frames else 0
        self._with_pairs = cache(lambda pairs: replace(run, prompt=run.prompt.with_frames(pairs * self._pair)))
        context = run.model.context
        self._most_pairs = self._pair and largest(context, lambda n: self._with_pairs(n).sample_tokens - context)

    def estimate(self, layout: Layout) -> Estimate:
        used = in_use(self.run, layout, needed := peak_of(self.run, layout))
        seconds = step_seconds(self.run, layout, used.retention)
        return Estimate(needed, used, seconds, self.most_frames([layout], needed.over))

    def most_frames(self, layouts: list[Layout], present_excess: float) -> int | None:
        """That one of these layouts and the model's context hold, at the present size of a frame."""
        present = self.run.prompt.pairs

        def over(pairs: int) -> float:
            return present_excess if pairs == present else excess(self._with_pairs(pairs), layouts)

        return self._pair * largest(self._most_pairs, over, present) if self._pair else None

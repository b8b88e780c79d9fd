"""A layout's peak, which layout is best, and how much one can take."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from vlkernels.planner import fsdp2_memory, megatron_memory
from vlkernels.planner.layouts import Layout, valid_layouts
from vlkernels.planner.parts import Parts
from vlkernels.planner.run import MEGATRON, Run
from vlkernels.planner.step_time import step_seconds


def peak_parts(run: Run, layout: Layout) -> Parts:
    """What the fullest GPU holds at its fullest moment."""
    moments = (megatron_memory if run.trainer == MEGATRON else fsdp2_memory).moments(run, layout)
    peak = max(moments, key=sum)
    return peak if run.engine_sleeps else peak._replace(engine=run.engine_bytes)


def excess(run: Run, layouts: list[Layout]) -> float:
    """Bytes by which the smallest of the layouts is too large; at most 0 if one fits."""
    return min(sum(peak_parts(run, layout)) for layout in layouts) - run.usable_bytes


def preference(run: Run, seconds: float, peak: float) -> tuple[bool, float, float]:
    """A key that puts the layouts that fit first, by speed, and then the others, by size."""
    return (True, peak, 0.0) if peak > run.usable_bytes else (False, round(seconds, 6), peak)


def best_fit(run: Run, given: dict[str, int]) -> Layout | None:
    peaks = {layout: sum(peak_parts(run, layout)) for layout in valid_layouts(run, **given)}
    fitting = (layout for layout, peak in peaks.items() if peak <= run.usable_bytes)
    return min(fitting, key=lambda layout: preference(run, step_seconds(run, layout), peaks[layout]), default=None)


def largest(most: int, over: Callable[[int], float], first: int = 1) -> int:
    """The last number up to `most` at which a rising function is at most 0, or 0. `first` is tried first.

    Memory is nearly linear in the tokens, so secants through the last two tries need few of them.
    """
    low, high, guess, last = 0, most + 1, min(first, most), None
    while high - low > 1:
        tried, value = guess, over(guess)
        low, high = (tried, high) if value <= 0 else (low, tried)
        if last is None:
            guess = most if value <= 0 else 1
        elif (slope := (value - last[1]) / (tried - last[0])) > 0 and low - 1 < (root := tried - value / slope) < high:
            guess = min(max(int(root), low + 1), high - 1)
        else:
            guess = (low + high) // 2
        last = tried, value
    return low


@dataclass(frozen=True)
class Estimate:
    parts: Parts
    fits: bool
    most_frames: int | None  # None without a video


class Estimator:
    """Of one run. Its longer and shorter variants are made once, for all the layouts."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._pair = run.prompt.tower.pair if run.prompt.tower else 0
        self._with_pairs = cache(lambda pairs: replace(run, prompt=run.prompt.with_frames(pairs * self._pair)))
        context = run.model.context
        self._most_pairs = self._pair and largest(context, lambda n: self._with_pairs(n).sample_tokens - context)

    def estimate(self, layout: Layout) -> Estimate:
        parts = peak_parts(self.run, layout)
        over = sum(parts) - self.run.usable_bytes
        return Estimate(parts, over <= 0, self.most_frames([layout], over))

    def most_frames(self, layouts: list[Layout], present_excess: float) -> int | None:
        """That one of these layouts and the model's context hold, at the present size of a frame."""
        present = self.run.prompt.pairs

        def over(pairs: int) -> float:
            return present_excess if pairs == present else excess(self._with_pairs(pairs), layouts)

        return self._pair * largest(self._most_pairs, over, present) if self._pair else None

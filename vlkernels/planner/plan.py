"""The whole answer for one run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil

from vlkernels.planner.changes import changes_that_fit
from vlkernels.planner.commands import fsdp2_command, swift_command
from vlkernels.planner.engine import context_length, engine_needs, engine_sizes, engine_tp
from vlkernels.planner.layouts import Layout, allows, layouts_of, work_of
from vlkernels.planner.run import FSDP2, GIB, MEGATRON, Run
from vlkernels.planner.search import Estimate, Estimator, best_fit, preference
from vlkernels.planner.step_time import step_seconds


@dataclass(frozen=True)
class Entry:
    layout: Layout
    seconds: float  # of a step; an estimate
    planned: Estimate  # one of the next two
    packed: Estimate | None  # None where only the stock trainer allows the layout
    stock: Estimate | None  # None where only vlkernels allows the layout


@dataclass(frozen=True)
class Plan:
    run: Run
    entries: list[Entry]  # the best first
    commands: dict[str, tuple[Layout, str]]  # by trainer, for its best layout that fits
    changes: list[str]  # when nothing fits, the smallest first
    notes: list[str]


def make_plan(run: Run, given: dict[str, int], video: str) -> Plan:
    """`given` has the sizes that the user fixed, and `video` is what the FSDP2 command will name."""
    with_packs, without = (Estimator(replace(run, packed=packed)) for packed in (True, False))
    own, other = (with_packs, without) if run.packed else (without, with_packs)
    entries = []
    for layout in layouts_of(run, **given):
        planned = own.estimate(layout)
        compared = other.estimate(layout) if allows(other.run, layout) else None
        sides = (planned, compared) if run.packed else (compared, planned)
        entries.append(Entry(layout, step_seconds(run, layout), planned, *sides))
    entries.sort(key=lambda entry: preference(run, entry.seconds, sum(entry.planned.parts)))

    best = entries[0]
    commands = dict(_commands(run, best.layout if best.planned.fits else None, given, video))
    changes = [] if best.planned.fits else changes_that_fit(run, given)
    return Plan(run, entries, commands, changes, list(_notes(run, best.layout)))


def _commands(
    run: Run, best: Layout | None, given: dict[str, int], video: str
) -> Iterator[tuple[str, tuple[Layout, str]]]:
    """The run's own trainer first. The other one gets a layout of its own."""
    other = replace(run, trainer=FSDP2 if run.trainer == MEGATRON else MEGATRON)
    for own, layout in ((run, best), (other, best_fit(other, given))):
        if layout and own.trainer == MEGATRON:
            yield MEGATRON, (layout, swift_command(own, layout))
        elif layout and run.packed and run.prompt.frames:  # the example patches its model, and reads a video
            yield FSDP2, (layout, fsdp2_command(own, layout, video))


def _notes(run: Run, best: Layout) -> Iterator[str]:
    model, prompt = run.model, run.prompt
    if run.sample_tokens > model.context:
        yield (
            f"A sample has {run.sample_tokens:,} tokens, over the model's context of {model.context:,}; "
            "shorten it, or extend the model's RoPE."
        )
    if (
        prompt.source
        and prompt.size
        and not prompt.max_pixels
        and prompt.frame_budget < prompt.source[0] * prompt.source[1]
    ):
        yield (
            f"The processor's budget for a whole clip shrinks these frames to {prompt.size[1]}x{prompt.size[0]}; "
            "pass --max-pixels to choose their size."
        )
    if engine_tp(run) is None:
        needed = engine_needs(run, tp := engine_sizes(run)[-1])
        cure = f"raise --engine-share to {ceil(100 * needed / run.usable_bytes) / 100}"
        yield (
            f"The engine will not start: even at TP{tp} it needs {needed / GIB:.1f} GiB a GPU for its weights and a "
            f"context of {context_length(run):,} tokens; "
            f"{cure if run.engine_share and needed < run.usable_bytes else 'give it larger GPUs, or several nodes'}."
        )
    if run.packed and not run.pack_samples and (samples := work_of(run, best).samples) < run.group:
        yield (
            f"{best} gives a rank {samples} samples a step, so a group of {run.group} runs its prompt more than once; "
            f"--global-batch {run.group * best.dp} would avoid that."
        )
    if run.trainer == FSDP2 and run.recompute == "selective":
        yield "FSDP2 has no selective recompute, so every activation is counted as kept."

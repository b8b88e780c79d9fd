"""The whole answer for one run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from vlkernels.planner.changes import changes_that_fit
from vlkernels.planner.commands.swift import swift_command
from vlkernels.planner.commands.trl import trl_command, trl_objection
from vlkernels.planner.commands.verl import verl_command
from vlkernels.planner.layouts import RankLayout, allows, layout_name, layouts_of
from vlkernels.planner.notes import notes_on
from vlkernels.planner.run import RunSpec
from vlkernels.planner.search import Estimate, Estimator, best_fit, in_use, peak_of, preference, seconds_of
from vlkernels.planner.trainers import FSDP2, SWIFT, SWIFT_RLHF, TRL, VERL, VERL_MEGATRON, TrainerSpec

_WRITERS = {SWIFT: swift_command, SWIFT_RLHF: swift_command, TRL: trl_command}
_WRITERS |= {VERL: verl_command, VERL_MEGATRON: verl_command}


@dataclass(frozen=True)
class LayoutEntry:
    layout: RankLayout
    planned: Estimate  # one of the next two
    packed: Estimate | None  # None where only the stock trainer allows the layout
    stock: Estimate | None  # None where only vlkernels allows the layout


@dataclass(frozen=True)
class LaunchCommand:
    trainer: TrainerSpec
    layout: str  # the name of its best that fits
    seconds: float  # of an iteration, estimated
    text: str


@dataclass(frozen=True)
class PlanReport:
    run: RunSpec
    entries: list[LayoutEntry]  # the best first
    commands: dict[str, LaunchCommand]  # by the trainer's name
    changes: list[str]  # when nothing fits, the smallest first
    notes: list[str]


def make_plan(run: RunSpec, given: dict[str, int], dataset: str | None, notes: list[str]) -> PlanReport:
    """`given` has the sizes that the user fixed, and `dataset` is what the commands will name."""
    with_packs, without = (Estimator(replace(run, packed=packed)) for packed in (True, False))
    own, other = (with_packs, without) if run.packed else (without, with_packs)
    entries = []
    for layout in layouts_of(run, **given):
        planned = own.estimate(layout)
        compared = other.estimate(layout) if allows(other.run, layout) else None
        entries.append(LayoutEntry(layout, planned, *((planned, compared) if run.packed else (compared, planned))))
    entries.sort(key=lambda entry: preference(sum(entry.planned.iteration), entry.planned.needed.excess))

    best = entries[0]
    commands = dict(_commands(run, best.layout if best.planned.fits else None, given, dataset))
    changes = [] if best.planned.fits else changes_that_fit(run, [entry.layout for entry in entries], given)
    return PlanReport(run, entries, commands, changes, [*notes, *notes_on(run, best.layout)])


def _commands(
    run: RunSpec, best: RankLayout | None, given: dict[str, int], dataset: str | None
) -> Iterator[tuple[str, LaunchCommand]]:
    """Yield the run's own trainer first. Another gets a layout of its own, and TRL stands in for a user's loop."""
    for named in {SWIFT: (SWIFT, FSDP2), FSDP2: (FSDP2, SWIFT)}.get(run.trainer, (run.trainer,)):
        own = replace(run, trainer=TRL if named is FSDP2 else named)
        own = own if own.trainer.shares_videos else replace(own, prompts_per_video=1, given_batch=run.global_batch)
        if own.trainer is TRL and trl_objection(own):
            continue
        if layout := best if own.trainer is run.trainer else best_fit(own, given):
            seconds = sum(seconds_of(own, layout, in_use(own, layout, peak_of(own, layout))))
            text = _WRITERS[own.trainer](own, layout, dataset)
            yield named.name, LaunchCommand(own.trainer, layout_name(own, layout), seconds, text)

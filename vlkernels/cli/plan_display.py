"""A plan in the terminal."""

from collections.abc import Iterator
from itertools import accumulate, compress

from rich.console import Console
from rich.table import Table
from rich.text import Text

from vlkernels.cli.plan_legend import legend
from vlkernels.memory.checkpoint_levels import AUTO, size_text
from vlkernels.planner.iteration import IterationSeconds
from vlkernels.planner.layouts import layout_name, work_of
from vlkernels.planner.memory_use import MemoryUse
from vlkernels.planner.report import LayoutEntry, PlanReport
from vlkernels.planner.rollout_memory import context_length
from vlkernels.planner.run import GIB, RunSpec
from vlkernels.planner.search import Estimate

_SHOWN = 8
_SMALL_BAR, _LARGE_BAR = 18, 60
_PALETTE = ("blue", "cyan", "yellow", "magenta", "green", "red", "bright_black")
_COLOURS = dict(zip(MemoryUse._fields, _PALETTE, strict=True))


def show(plan: PlanReport, everything: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=200)  # a narrow one would cut off numbers

    def say(*lines: str | Text, style: str = "") -> None:
        for line in lines:
            console.print(line, style=style, soft_wrap=True)  # unbroken, so that it can be pasted

    run, best = plan.run, plan.entries[0]
    headline, *details = _answer(plan)
    say(headline, style="bold")
    say(*details, "", *_inputs(plan), "")
    console.print(_table(run, plan.entries if everything else plan.entries[:_SHOWN]))
    if not everything and len(plan.entries) > _SHOWN:
        say(f"{len(plan.entries) - _SHOWN} more layouts: --all lists them.")
    say("", *legend(run), "", style="dim")

    say(f"{layout_name(run, best.layout)}, GiB on the fullest GPU:", style="bold")
    console.print(_parts_table(best))
    for name, estimate in _sides(best):
        say(Text(f"{name:<10}") + _bar(run, estimate.parts, _LARGE_BAR, max(sum(e.parts) for _, e in _sides(best))))
    say("", *(_verdict(run, name, estimate) for name, estimate in _sides(best)), *_budget(run, best))
    for note in plan.notes:
        say("", note, style="yellow")
    for command in plan.commands.values():
        title = f"# {command.trainer.title}: {command.layout}, an estimated {command.seconds:,.1f} s an iteration"
        say("", title, style="bold")
        say(command.text)


def _answer(plan: PlanReport) -> Iterator[str]:
    """Say whether the run fits, and how or what to change."""
    run, best = plan.run, plan.entries[0]
    if plan.changes:
        yield f"Nothing fits. The smallest change that would: {plan.changes[0]}"
        yield from (f"  or {change}" for change in plan.changes[1:])
    elif not best.planned.fits:
        yield "Nothing fits, and no one change is enough. Check --margin and --engine-share."
    else:
        needed, seconds = sum(best.planned.parts) / GIB, best.planned.iteration
        yield f"It fits. Use {layout_name(run, best.layout)}, which needs {needed:.1f} GiB of each GPU."
        parts = " + ".join(f"{name} {time:,.1f}" for name, time in seconds._asdict().items())
        yield f"An iteration takes an estimated {sum(seconds):,.1f} s: {parts}."
        yield from _against_stock(plan)
    if plan.notes:
        yield f"See the {'note' if len(plan.notes) == 1 else f'{len(plan.notes)} notes'} below."


def _inputs(plan: PlanReport) -> list[str]:
    run, prompt = plan.run, plan.run.prompt
    tuning = f"LoRA of rank {run.lora_rank}" if run.lora_rank else "full tuning"
    tower = f", {'trained' if run.train_tower else 'frozen'} tower" if run.model.tower else ""
    size = f" of {prompt.size[1]}x{prompt.size[0]}" if prompt.size else ""
    media = [f"{prompt.frames:,} frames{size}"] * bool(prompt.frames)
    if prompt.images and prompt.image_size:
        media.append(f"{prompt.images:,} images of {prompt.image_size[1]}x{prompt.image_size[0]}")
    video = f"{' and '.join(media)}: {prompt.patches:,} patches, " if media else ""
    turns = f" in {run.turns} turns" if run.turns > 1 else ""
    questions = f", in {run.prompts_per_video} questions a video" * (run.prompts_per_video > 1)
    engine = f"; the engine's context is {context_length(run):,}" * run.uses_engine
    work = work_of(run, plan.entries[0].layout)
    return [
        f"{run.model.name}: {run.model.parameters / 1e9:.1f}B parameters, {tuning}{tower}, recompute {run.recompute}, "
        + (f"a KL term of {run.beta:g}" if run.beta else "no KL term"),
        f"{run.trainer.title}, {'with' if run.packed else 'without'} vlkernels, on {run.gpus:,} x "
        f"{run.gpu_bytes / GIB:g} GiB; {run.usable_bytes / GIB:.1f} usable after a margin of {run.margin:.0%}",
        f"{video}{prompt.tokens:,} prompt tokens{questions}{engine}",
        f"{run.global_batch:,} samples a step, in groups of {run.group} x {run.tail_tokens:,} tokens{turns}; "
        f"{work.tokens:,} tokens in a {'pack' if run.packed else 'sample'}",
    ]


def _sides(entry: LayoutEntry) -> list[tuple[str, Estimate]]:
    return [(name, estimate) for name, estimate in (("vlkernels", entry.packed), ("stock", entry.stock)) if estimate]


def _table(run: RunSpec, entries: list[LayoutEntry]) -> Table:
    sizes = ["tp", "pp", "cp", "dp", *["ep"] * bool(run.model.experts)] if run.trainer.on_megatron else ["cp", "dp"]
    wrapper = ["Weights"] * (not run.trainer.on_megatron)
    table = Table(*wrapper, box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for name in (*map(str.upper, sizes), "Iteration,\nest. s", *map(str.title, IterationSeconds._fields), "Peak,\nGiB"):
        table.add_column(name, justify="right")
    table.add_column("Fits")
    table.add_column("Parts", no_wrap=True)
    other = "Stock" if run.packed else "vlkernels"
    wanted = [bool(run.prompt.frames), True, True, bool(run.prompt.frames)]
    for name in compress(("Most\nframes", f"{other}\nest. s", f"{other}\nGiB", f"{other}\nframes"), wanted):
        table.add_column(name, justify="right")
    longest = max(sum(entry.planned.parts) for entry in entries)
    for entry in entries:
        own, compared = entry.planned, entry.stock if run.packed else entry.packed
        last = compress((_frames(own), _seconds(compared), _peak(compared), _frames(compared)), wanted)
        names = ["DDP" if entry.layout.ddp else "FSDP2"] * len(wrapper)
        names += [str(getattr(entry.layout, name)) for name in sizes]
        times = (f"{time:,.1f}" for time in own.iteration)
        bar = _bar(run, own.parts, _SMALL_BAR, longest)
        table.add_row(*names, _seconds(own), *times, _peak(own), "yes" if own.fits else "no", bar, *last)
    return table


def _peak(estimate: Estimate | None) -> Text:
    return Text(f"{sum(estimate.parts) / GIB:,.1f}", "green" if estimate.fits else "red") if estimate else Text("-")


def _seconds(estimate: Estimate | None) -> Text:
    return Text(f"{sum(estimate.iteration):,.1f}" if estimate else "-")


def _frames(estimate: Estimate | None) -> Text:
    return Text(f"{estimate.max_frames or 0:,}" if estimate else "-")


def _parts_table(entry: LayoutEntry) -> Table:
    table = Table("", box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for name, colour in (_COLOURS | {"peak": "bold"}).items():
        table.add_column(Text(name, colour), justify="right")
    for name, estimate in _sides(entry):
        table.add_row(name, *(f"{size / GIB:,.1f}" for size in estimate.parts), _peak(estimate))
    return table


def _bar(run: RunSpec, parts: MemoryUse, width: int, longest: float) -> Text:
    """Draw each part in its initial, so that the bar can be read without colour."""
    scale, bar = width / max(longest, run.usable_bytes), Text()
    for name, end in zip(MemoryUse._fields, accumulate(parts), strict=True):
        bar.append(name[0].upper() * (round(end * scale) - len(bar)), f"reverse {_COLOURS[name]}")
    limit = round(run.usable_bytes * scale)
    bar.append("." * (limit - len(bar)), "dim")
    return Text("|").join(bar.divide([limit])) if limit < len(bar) else bar + "|"


def _verdict(run: RunSpec, name: str, estimate: Estimate) -> str:
    spare = (run.usable_bytes - sum(estimate.parts)) / GIB
    start = "With vlkernels" if name == "vlkernels" else "Without vlkernels"
    what = f"{run.prompt.frames:,} frames" if run.prompt.frames else f"samples of {run.sample_tokens:,} tokens"
    if estimate.fits:
        return f"{start}, {what} fit, with {spare:.1f} GiB to spare."
    if spare >= 0:
        needed = size_text(estimate.needed.checkpoints.min_budget)
        return f"{start}, {what} do not fit the budget: a pack needs {needed}."
    sizes = sorted(estimate.parts._asdict().items(), key=lambda part: -part[1])[:3]
    largest = ", ".join(f"{part} {size / GIB:.1f} GiB" for part, size in sizes)
    return f"{start}, {what} do not fit: {-spare:.1f} GiB too much. The largest parts are {largest}."


def _budget(run: RunSpec, entry: LayoutEntry) -> Iterator[str]:
    used = entry.planned.used
    choice, budget, *_ = used.first_checkpoints
    if used.kept and entry.planned.fits:
        yield "Each prompt runs forward once, for both sampling and the update."
    if budget is not None and entry.planned.fits:
        attending, layers = run.model.attending, run.model.layers // entry.layout.pp
        yield (
            f"{'The default' if run.budget == AUTO else 'The'} activation budget, {budget / GIB:.1f} GiB, "
            f"checkpoints {choice.recomputed} of {layers} layers, keeps attention's output in "
            f"{attending(choice.recomputed) - attending(choice.without_attention)} of them, and offloads "
            f"{choice.offloaded}. The peak is then {sum(used.parts) / GIB:.1f} GiB."
        )


def _against_stock(plan: PlanReport) -> Iterator[str]:
    """Compare with the other side in its own best layout."""
    stocks = [(entry.stock, entry.layout) for entry in plan.entries if entry.stock]
    if plan.run.packed and stocks:
        stock, layout = min(stocks, key=lambda pair: (not pair[0].fits, sum(pair[0].iteration)))
        yield (
            f"Without vlkernels it would take {sum(stock.iteration):,.1f} s at best, as {layout_name(plan.run, layout)}"
            f"{'' if stock.fits else ', if that fitted'}."
        )

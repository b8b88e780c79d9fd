"""What to change when nothing fits."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vlkernels.limits import MAX_GPU_GIB, MAX_RANKS
from vlkernels.planner.engine import engine_tp
from vlkernels.planner.layouts import Layout, layouts_of, valid_layouts
from vlkernels.planner.prompts import Prompt
from vlkernels.planner.run import GIB, MEGATRON, Run
from vlkernels.planner.search import Estimator, best_fit, excess, largest

_LORA_RANK = 32


def changes_that_fit(run: Run, given: dict[str, int]) -> list[str]:
    """Each is enough alone. Those that leave the training itself as it is come first, and more hardware last."""
    layouts = layouts_of(run, **given)
    found = []
    if given and (best := best_fit(run, {})):
        found.append(f"use {best}")
    found += [name for name, fields in _free_switches(run) if _any_fits(replace(run, **fields), given)]
    found += [*_smaller_engine(run, layouts), *_smaller_packs(run, layouts)]
    if not found:
        found += _together(run, given, list(_free_switches(run)))
    found += [*_shorter_prompts(run, layouts), *_shorter_completions(run, layouts)]
    found += [name for name, fields in _tuning_switches(run) if _any_fits(replace(run, **fields), given)]
    if not found:
        found += _together(run, given, [*_free_switches(run), *_tuning_switches(run)])
    return [*found, *_more_gpus(run), *_larger_gpus(run, layouts)]


def _any_fits(run: Run, given: dict[str, int]) -> bool:
    return any(excess(run, [layout]) <= 0 for layout in valid_layouts(run, **given))


def _free_switches(run: Run) -> Iterator[tuple[str, dict[str, Any]]]:
    if run.model.tower and not run.packed:
        yield "use vlkernels (no --stock)", {"packed": True}
    if run.recompute != "full":
        yield "--recompute full", {"recompute": "full"}
    if run.engine_share and not run.engine_sleeps:
        yield "--engine-sleeps", {"engine_sleeps": True}
    if not run.offload:
        yield "--offload", {"offload": True}


def _tuning_switches(run: Run) -> Iterator[tuple[str, dict[str, Any]]]:
    if run.train_tower:
        yield "freeze the tower (no --train-tower)", {"train_tower": False}
    if not run.lora_rank:
        yield f"--lora-rank {_LORA_RANK}", {"lora_rank": _LORA_RANK}


def _together(run: Run, given: dict[str, int], switches: list[tuple[str, dict[str, Any]]]) -> Iterator[str]:
    """A set of switches that is enough, and from which none can be left out."""

    def enough(chosen: list[tuple[str, dict[str, Any]]]) -> bool:
        return _any_fits(replace(run, **{name: value for _, fields in chosen for name, value in fields.items()}), given)

    if len(switches) > 1 and enough(switches):
        for switch in switches[::-1]:
            if enough(fewer := [other for other in switches if other is not switch]):
                switches = fewer
        yield " with ".join(name for name, _ in switches)


def _smaller_engine(run: Run, layouts: list[Layout]) -> Iterator[str]:
    percent = largest(int(100 * run.engine_share), lambda n: excess(replace(run, engine_share=n / 100), layouts))
    if percent and engine_tp(replace(run, engine_share=percent / 100)):
        yield f"--engine-share {percent / 100}"


def _smaller_packs(run: Run, layouts: list[Layout]) -> Iterator[str]:
    packs = run.packed and run.trainer == MEGATRON
    if packs and (samples := largest(run.group, lambda n: excess(replace(run, pack_samples=n), layouts))):
        yield f"--pack-samples {samples}"


def _shorter_prompts(run: Run, layouts: list[Layout]) -> Iterator[str]:
    if not run.prompt.frames:
        if length := largest(run.prompt.tokens, lambda n: excess(replace(run, prompt=Prompt(n)), layouts)):
            yield f"--prompt-tokens {length}"
    elif frames := Estimator(run).most_frames(layouts, excess(run, layouts)):
        budget = run.prompt.source and not run.prompt.max_pixels  # the processor would spend the rest on larger frames
        size = f" --max-pixels {run.prompt.with_frames(frames).max_pixels}" if budget else ""
        tokens = "" if run.prompt.source else f" --prompt-tokens {run.prompt.with_frames(frames).tokens}"
        yield f"--frames {frames}{size}{tokens}"


def _shorter_completions(run: Run, layouts: list[Layout]) -> Iterator[str]:
    most = run.completion_tokens
    if length := largest(most, lambda n: excess(replace(run, completion_tokens=n), layouts)):
        yield f"--completion-tokens {length}"


def _more_gpus(run: Run) -> Iterator[str]:
    gpus = run.gpus
    while (gpus := 2 * gpus if 2 * gpus <= run.gpus_per_node else _whole_nodes(run, 2 * gpus)) <= MAX_RANKS:
        if best := best_fit(replace(run, gpus=gpus), {}):
            yield f"--gpus {gpus}, as {best}"
            return


def _whole_nodes(run: Run, gpus: int) -> int:
    return gpus - gpus % run.gpus_per_node


def _larger_gpus(run: Run, layouts: list[Layout]) -> Iterator[str]:
    """Searched for, because a colocated engine's share grows with the GPU."""
    smallest = min(layouts, key=lambda layout: excess(run, [layout]))
    too_small = largest(MAX_GPU_GIB, lambda size: 1 - excess(replace(run, gpu_bytes=size * GIB), [smallest]))
    if too_small < MAX_GPU_GIB:
        yield f"--gpu-memory {too_small + 1}"

"""What to change when nothing fits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from heapq import nsmallest
from typing import Any

from vlkernels.layout.limits import MAX_GPU_GIB, MAX_RANKS
from vlkernels.memory.checkpoint_levels import read_budget, size_text
from vlkernels.planner.layouts import RankLayout, layout_name, valid_layouts
from vlkernels.planner.rollout_memory import engine_tp
from vlkernels.planner.run import GIB, RunSpec
from vlkernels.planner.search import Estimator, best_fit, excess, largest, peak_of, resident_bytes

_LORA_RANK = 32
_MAX_LAYOUTS = 24
_BUDGET_ROOM = 1.03  # prompts differ in their text, and ranks in their tokens

_Switch = tuple[str, dict[str, Any]]  # what a user types, and the fields of the run that it changes


def changes_that_fit(run: RunSpec, by_size: list[RankLayout], given: dict[str, int]) -> list[str]:
    """List changes that are each enough alone: first those that leave the training as it is, and last hardware."""
    # Of a thousand layouts, those are tried that are smallest now, and those that would be with the shortest input.
    lightest = nsmallest(_MAX_LAYOUTS, by_size, key=partial(resident_bytes, run))
    layouts = list(dict.fromkeys([*by_size[:_MAX_LAYOUTS], *lightest]))
    found = []
    if given and (best := best_fit(run, {})):
        found.append(f"use {layout_name(run, best)}")
    found += [name for name, fields in _free_switches(run) if _any_fits(replace(run, **fields), layouts, given)]
    found += [*_other_budget(run, layouts), *_smaller_engine(run, layouts), *_smaller_packs(run, layouts)]
    if not found:
        found += _together(run, layouts, given, list(_free_switches(run)))
    found += [*_shorter_prompts(run, layouts), *_shorter_completions(run, layouts)]
    found += [name for name, fields in _tuning_switches(run) if _any_fits(replace(run, **fields), layouts, given)]
    if not found:
        found += _together(run, layouts, given, [*_free_switches(run), *_tuning_switches(run)])
    return [*found, *_more_gpus(run), *_larger_gpus(run, layouts)]


def _any_fits(run: RunSpec, layouts: list[RankLayout], given: dict[str, int]) -> bool:
    """Say whether a layout fits. Where there were few they are listed anew, since a switch can allow more."""
    candidates = valid_layouts(run, **given) if len(layouts) < _MAX_LAYOUTS else layouts
    return any(excess(run, [layout]) <= 0 for layout in candidates)


def _free_switches(run: RunSpec) -> Iterator[_Switch]:
    if not run.packed:
        yield "use vlkernels (no --stock)", {"packed": True}
    if run.recompute != "full":
        yield "--recompute full", {"recompute": "full"}
    if run.engine_share and not run.engine_sleeps:
        yield "--engine-sleeps", {"engine_sleeps": True}
    if (
        not run.offload
        and run.trainer.offloads
        and (run.trainer.on_megatron or (run.packed and run.recompute == "full"))
    ):
        yield "--offload", {"offload": True}


def _tuning_switches(run: RunSpec) -> Iterator[_Switch]:
    if run.train_tower and (run.trainer.freezes_tower or run.lora_rank):
        yield "freeze the tower (no --train-tower)", {"train_tower": False}
    if run.has_reference_model and not run.trainer.offloads_reference:
        yield "--beta 0", {"beta": 0.0}
    if not run.lora_rank:
        yield f"--lora-rank {_LORA_RANK}", {"lora_rank": _LORA_RANK}


def _together(run: RunSpec, layouts: list[RankLayout], given: dict[str, int], switches: list[_Switch]) -> Iterator[str]:
    """Find a set of switches that is enough, and from which none can be left out."""

    def enough(chosen: list[_Switch]) -> bool:
        changed = replace(run, **{name: value for _, fields in chosen for name, value in fields.items()})
        return _any_fits(changed, layouts, given)

    if len(switches) > 1 and enough(switches):
        for switch in switches[::-1]:
            if enough(fewer := [other for other in switches if other is not switch]):
                switches = fewer
        yield " with ".join(name for name, _ in switches)


def _other_budget(run: RunSpec, layouts: list[RankLayout]) -> Iterator[str]:
    """Suggest just above the smallest budget that a pack can meet, with its checkpoints in CPU memory."""
    if run.packed:
        smallest = min(layouts, key=lambda layout: excess(run, [layout]))
        budgeted = replace(run, given_budget=1, recompute="full")
        size = size_text(_BUDGET_ROOM * peak_of(budgeted, smallest).checkpoints.min_budget)
        if excess(replace(budgeted, given_budget=read_budget(size)), [smallest]) <= 0:
            yield f"--activation-budget {size}"


def _smaller_engine(run: RunSpec, layouts: list[RankLayout]) -> Iterator[str]:
    percent = largest(int(100 * run.engine_share), lambda n: excess(replace(run, engine_share=n / 100), layouts))
    if percent and engine_tp(replace(run, engine_share=percent / 100)):
        yield f"--engine-share {percent / 100}"


def _smaller_packs(run: RunSpec, layouts: list[RankLayout]) -> Iterator[str]:
    packs = run.packed and run.trainer.caps_packs
    if packs and (samples := largest(run.group, lambda n: excess(replace(run, pack_samples=n), layouts))):
        yield f"--pack-samples {samples}"


def _shorter_prompts(run: RunSpec, layouts: list[RankLayout]) -> Iterator[str]:
    def excess_with(**fields: Any) -> float:
        return excess(replace(run, prompt=replace(run.prompt, **fields)), layouts)

    if images := largest(run.prompt.images, lambda n: excess_with(images=n)):
        yield f"--images {images}"
    if not run.prompt.patches:
        if length := largest(run.prompt.tokens, lambda n: excess_with(text_tokens=n)):
            yield f"--prompt-tokens {length}"
    elif frames := Estimator(run).max_frames(layouts, excess(run, layouts)):
        budget = run.prompt.source and not run.prompt.max_pixels  # the processor would spend the rest on larger frames
        size = f" --max-pixels {run.prompt.with_frames(frames).max_pixels}" if budget else ""
        tokens = "" if run.prompt.source else f" --prompt-tokens {run.prompt.with_frames(frames).tokens}"
        yield f"--frames {frames}{size}{tokens}"


def _shorter_completions(run: RunSpec, layouts: list[RankLayout]) -> Iterator[str]:
    if length := largest(run.completion_tokens, lambda n: excess(replace(run, completion_tokens=n), layouts)):
        yield f"--completion-tokens {length}"
    if turns := largest(run.turns - 1, lambda n: excess(replace(run, turns=n), layouts)):
        yield f"--turns {turns}"


def _more_gpus(run: RunSpec) -> Iterator[str]:
    gpus = run.gpus
    while (gpus := 2 * gpus // run.gpus_per_node * run.gpus_per_node or 2 * gpus) <= MAX_RANKS:  # in whole nodes
        if best := best_fit(replace(run, gpus=gpus), {}):
            yield f"--gpus {gpus}, as {layout_name(run, best)}"
            return


def _larger_gpus(run: RunSpec, layouts: list[RankLayout]) -> Iterator[str]:
    """Search for the size, because a colocated engine's share grows with the GPU."""
    smallest = min(layouts, key=lambda layout: excess(run, [layout]))
    too_small = largest(MAX_GPU_GIB, lambda size: 1 - excess(replace(run, gpu_bytes=size * GIB), [smallest]))
    if too_small < MAX_GPU_GIB:
        yield f"--gpu-memory {too_small + 1}"

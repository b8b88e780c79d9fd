"""`vlkernels plan`: make the plan, and print it for people or as JSON."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from vlkernels.cli.plan_options import given_sizes, run_of
from vlkernels.cli.plan_overruled import overruled_flags
from vlkernels.planner.layouts import ulysses_size, work_of
from vlkernels.planner.report import LayoutEntry, PlanReport, make_plan
from vlkernels.planner.rollout_memory import context_length, engine_tp
from vlkernels.planner.run import GIB, RunSpec
from vlkernels.planner.search import Estimate, Peak

_JSON_FORMAT = 1


def run_plan(options: Namespace) -> int:
    run = run_of(options)
    plan = make_plan(run, given_sizes(options), options.dataset, list(overruled_flags(options, run)))
    if options.json:
        print(_as_json(_report(plan)))
    else:
        from vlkernels.cli.plan_display import show

        show(plan, options.all)
    return 0


def _as_json(report: dict[str, Any]) -> str:
    """Write a line for each field and each layout. Indenting a thousand layouts would take a third of the time."""
    fields = {name: json.dumps(value) for name, value in report.items() if name != "layouts"}
    fields["layouts"] = "[\n" + ",\n".join(f"    {json.dumps(layout)}" for layout in report["layouts"]) + "\n  ]"
    return "{\n" + ",\n".join(f'  "{name}": {text}' for name, text in fields.items()) + "\n}"


def _report(plan: PlanReport) -> dict[str, Any]:
    run, prompt = plan.run, plan.run.prompt
    height, width = prompt.size or (None, None)
    return {
        "format": _JSON_FORMAT,
        "model": run.model.name,
        "parameters": run.model.parameters,
        "trainer": run.trainer.name,
        "vlkernels": run.packed,
        "frames": prompt.frames,
        "frame_width": width,
        "frame_height": height,
        "patches": prompt.patches,
        "video_tokens": prompt.video_tokens,
        "prompt_tokens": prompt.tokens,
        "images": prompt.images,
        "image_tokens": prompt.images * prompt.image_tokens,
        "turns": run.turns,
        "sample_tokens": run.sample_tokens,
        "prompts_per_video": run.prompts_per_video,
        "beta": run.beta,
        "global_batch": run.global_batch,
        "gpu_gib": run.gpu_bytes / GIB,
        "usable_gib": round(run.usable_bytes / GIB, 3),
        "margin": run.margin,
        "assumed_rates": asdict(run.rates),
        "engine": {"context_length": context_length(run), "tp": engine_tp(run)},
        "fits": plan.entries[0].planned.fits,
        "layouts": [_entry(run, entry) for entry in plan.entries],
        "commands": {trainer: command.text for trainer, command in plan.commands.items()},
        "changes": plan.changes,
        "notes": plan.notes,
    }


def _entry(run: RunSpec, entry: LayoutEntry) -> dict[str, Any]:
    packed, stock = (side and _estimate(side) for side in (entry.packed, entry.stock))
    return {
        **vars(entry.layout),
        "sp": entry.layout.tp > 1,
        "all_to_all": ulysses_size(run, entry.layout),
        "pack_tokens": work_of(run, entry.layout).tokens,
        **((packed if run.packed else stock) or {}),
        "with_vlkernels": packed,
        "stock": stock,
    }


def _estimate(estimate: Estimate) -> dict[str, Any]:
    return {
        "peak_gib": round(sum(estimate.parts) / GIB, 3),
        "fits": estimate.fits,
        "parts_gib": {name: round(size / GIB, 3) for name, size in estimate.parts._asdict().items()},
        "most_frames": estimate.max_frames,
        "estimated_step_seconds": round(estimate.seconds, 3),
        "estimated_iteration_seconds": round(sum(estimate.iteration), 3),
        "iteration_parts_seconds": {name: round(time, 3) for name, time in estimate.iteration._asdict().items()},
        "keeps_prompts": estimate.used.kept is not None,
        "activation_budget": _budget(estimate.used),
    }


def _budget(used: Peak) -> dict[str, Any] | None:
    (choice, budget, *_), min_budget = used.first_checkpoints, used.checkpoints.min_budget
    if budget is None:
        return None
    return {
        "gib": round(budget / GIB, 3),
        "least_gib": round(min_budget / GIB, 3),
        "peak_gib": round(sum(used.parts) / GIB, 3),
        "layers_recomputed": choice.recomputed,
        "layers_without_attention": choice.without_attention,
        "layers_offloaded": choice.offloaded,
    }

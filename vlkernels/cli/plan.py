"""`vlkernels plan`: make the plan, and print it for people or as JSON."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from vlkernels.cli.plan_options import given_sizes, run_of
from vlkernels.planner.engine import context_length, engine_tp
from vlkernels.planner.layouts import ulysses_size, work_of
from vlkernels.planner.plan import Entry, Plan, make_plan
from vlkernels.planner.run import GIB, Run
from vlkernels.planner.search import Estimate

_JSON_FORMAT = 1


def run_plan(options: Namespace) -> int:
    plan = make_plan(run_of(options), given_sizes(options), options.video or "clip.mp4")
    if options.json:
        print(_as_json(_report(plan)))
    else:
        from vlkernels.cli.plan_display import show

        show(plan, options.all)
    return 0


def _as_json(report: dict[str, Any]) -> str:
    """A line for each field and each layout. Indenting all of a thousand layouts would take a third of the time."""
    fields = {name: json.dumps(value) for name, value in report.items() if name != "layouts"}
    fields["layouts"] = "[\n" + ",\n".join(f"    {json.dumps(layout)}" for layout in report["layouts"]) + "\n  ]"
    return "{\n" + ",\n".join(f'  "{name}": {text}' for name, text in fields.items()) + "\n}"


def _report(plan: Plan) -> dict[str, Any]:
    run, prompt = plan.run, plan.run.prompt
    height, width = prompt.size or (None, None)
    return {
        "format": _JSON_FORMAT,
        "model": run.model.name,
        "parameters": run.model.parameters,
        "trainer": run.trainer,
        "vlkernels": run.packed,
        "frames": prompt.frames,
        "frame_width": width,
        "frame_height": height,
        "patches": prompt.patches,
        "video_tokens": prompt.video_tokens,
        "prompt_tokens": prompt.tokens,
        "global_batch": run.global_batch,
        "gpu_gib": run.gpu_bytes / GIB,
        "usable_gib": round(run.usable_bytes / GIB, 3),
        "margin": run.margin,
        "assumed_rates": asdict(run.rates),
        "engine": {"context_length": context_length(run), "tp": engine_tp(run)},
        "fits": plan.entries[0].planned.fits,
        "layouts": [_entry(run, entry) for entry in plan.entries],
        "commands": {trainer: command for trainer, (_, command) in plan.commands.items()},
        "changes": plan.changes,
        "notes": plan.notes,
    }


def _entry(run: Run, entry: Entry) -> dict[str, Any]:
    return {
        **vars(entry.layout),
        "sp": entry.layout.tp > 1,
        "all_to_all": ulysses_size(run, entry.layout),
        "pack_tokens": work_of(run, entry.layout).tokens,
        "estimated_step_seconds": round(entry.seconds, 3),
        **_estimate(entry.planned),
        "with_vlkernels": entry.packed and _estimate(entry.packed),
        "stock": entry.stock and _estimate(entry.stock),
    }


def _estimate(estimate: Estimate) -> dict[str, Any]:
    return {
        "peak_gib": round(sum(estimate.parts) / GIB, 3),
        "fits": estimate.fits,
        "parts_gib": {name: round(size / GIB, 3) for name, size in estimate.parts._asdict().items()},
        "most_frames": estimate.most_frames,
    }

"""The runs on which the planner is compared with traces, as arguments of `vlkernels plan`.

`benchmarks.trace.plans` makes the traces.
"""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from vlkernels.cli.plan_options import add_plan_options, given_sizes, run_of
from vlkernels.planner.layouts import RankLayout, layouts_of
from vlkernels.planner.run import RunSpec
from vlkernels.planner.search import peak_of

PEAKS = Path(__file__).parents[1] / "benchmarks" / "results" / "traced-plans.json"

_CASE_A = "--tp 2 --pp 2 --recompute selective --global-batch 32 --steps-per-generation 4"

# The formulas were written with these traces in view.
SEEN = [
    "--model 8B --lora-rank 32 --frames 180 --max-pixels 501760 --tp 2 --cp 2",
    f"--model 8B --lora-rank 32 --frames 180 --max-pixels 501760 {_CASE_A}",
    "--model 2B --train-tower --frames 64 --max-pixels 501760 --cp 2",
    "--model 30B-A3B --lora-rank 16 --frames 96 --max-pixels 501760 --tp 2 --cp 2 --ep 8",
    "--model 8B --frames 64 --group 8 --completion-tokens 2k --cp 2 --pp 2",
    f"--stock --model 8B --lora-rank 32 --frames 32 --max-pixels 786432 {_CASE_A}",
    "--stock --model 2B --train-tower --frames 32 --max-pixels 501760 --group 4 --tp 1",
    "--trainer fsdp2 --model 8B --lora-rank 32 --frames 180 --max-pixels 501760 --cp 4",
    "--trainer fsdp2 --model 2B --train-tower --frames 128 --max-pixels 501760 --offload --cp 2",
    "--trainer fsdp2 --model 30B-A3B --lora-rank 32 --frames 64 --max-pixels 501760 --cp 2",
    "--trainer fsdp2 --model 2B --lora-rank 8 --frames 32 --recompute none --cp 1",
    "--trainer fsdp2 --model 8B --frames 16 --group 4 --cp 8",
    "--trainer fsdp2 --stock --model 8B --lora-rank 32 --frames 64 --max-pixels 501760 --cp 1",
    "--trainer fsdp2 --stock --model 2B --train-tower --frames 32 --max-pixels 501760 --cp 1",
    "--model 32B --gpus 16 --lora-rank 64 --frames 256 --max-pixels 501760 --group 8 --tp 4 --cp 2 --pp 2",
    "--model 8B --gpus 16 --train-tower --frames 120 --max-pixels 360p --completion-tokens 512 --tp 4 --cp 2",
    "--model 2B --gpus 4 --lora-rank 8 --frames 96 --group 32 --completion-tokens 256 --recompute selective --cp 4",
    "--model 30B-A3B --gpus 32 --frames 128 --max-pixels 501760 --group 8 --cp 4 --pp 2 --ep 8",
    "--model 8B --gpus 32 --lora-rank 16 --frames 768 --max-pixels 501760 --cp 16",
    f"--stock --model 8B --lora-rank 32 --frames 180 --max-pixels 501760 {_CASE_A}",
    "--stock --model 8B --frames 48 --max-pixels 360p --group 8 --completion-tokens 1k --tp 4",
    "--stock --model 2B --lora-rank 16 --frames 64 --group 8 --recompute selective --tp 2",
    "--trainer fsdp2 --model 32B --gpus 16 --lora-rank 16 --frames 360 --max-pixels 501760 --group 8 --cp 8",
    "--trainer fsdp2 --model 8B --gpus 16 --train-tower --frames 240 --max-pixels 360p --completion-tokens 1k --cp 4",
    "--trainer fsdp2 --model 8B --lora-rank 64 --frames 512 --max-pixels 501760 --group 4 --offload --cp 8",
    "--trainer fsdp2 --model 30B-A3B --gpus 32 --frames 200 --max-pixels 360p --group 8 --cp 4",
    "--trainer fsdp2 --model 2B --gpus 2 --lora-rank 32 --train-tower --frames 100 --group 32 --cp 2",
    "--trainer fsdp2 --stock --model 32B --gpus 32 --frames 24 --max-pixels 501760 --completion-tokens 2k --cp 1",
    "--trainer fsdp2 --stock --model 2B --gpus 4 --lora-rank 16 --frames 48 --recompute none --cp 1",
    "--model 8B --lora-rank 32 --frames 180 --max-pixels 501760 --activation-budget 30 --cp 4",
    "--model 2B --frames 128 --max-pixels 501760 --activation-budget 6 --tp 2 --pp 2",
    "--trainer trl --model 8B --lora-rank 32 --frames 180 --max-pixels 501760 --activation-budget 36 --cp 8",
    "--trainer trl --model Qwen3.5-9B --lora-rank 32 --frames 180 --max-pixels 501760 --cp 1",
    "--trainer verl --model 8B --frames 64 --max-pixels 501760 --cp 2",
    "--trainer trl --model Qwen3.5-27B --gpus 32 --frames 256 --max-pixels 360p --activation-budget 45 --cp 8",
    "--trainer verl --model 8B --lora-rank 64 --images 2 --turns 8 --turn-images 1 --activation-budget 40 --cp 4",
]

# No formula was changed for these. A run that leads to a change moves up, and a new one takes its place.
HELD_OUT = [
    "--model 4B --gpus 4 --lora-rank 16 --fps 1 --duration 4min --max-pixels 360p --activation-budget 20 --tp 2 --cp 2",
    "--model 235B-A22B --gpus 64 --lora-rank 8 --frames 120 --max-pixels 501760 --group 8 --tp 4 --cp 2 --pp 2 --ep 8",
    "--model 32B --gpus 16 --frames 96 --max-pixels 360p --completion-tokens 1k --activation-budget 16 --tp 8 --cp 2",
    "--trainer trl --model 4B --gpus 4 --train-tower --images 24 --resolution 1080p --group 8 --cp 2",
    "--trainer trl --model 32B --gpus 16 --lora-rank 64 --frames 400 --max-pixels 501760 --activation-budget 22 --cp 4",
    "--trainer trl --model 8B --gpus 16 --frames 24 --max-pixels 360p --group 8 --activation-budget 30 --cp 4",
    "--trainer trl --model Qwen3.5-35B-A3B --lora-rank 16 --frames 128 --max-pixels 501760 --group 8 --cp 2",
    "--trainer fsdp2 --model 2B --lora-rank 16 --frames 16 --turns 6 --turn-tokens 1k --activation-budget 30 --cp 2",
    "--trainer verl --model 30B-A3B --gpus 32 --duration 90 --max-pixels 360p --completion-tokens 2k --cp 4",
    "--trainer fsdp2 --model Qwen3.5-2B --gpus 2 --frames 300 --max-pixels 360p --offload "
    "--activation-budget 40 --cp 1",
]


def options_of(case: str) -> Namespace:
    add_plan_options(parser := ArgumentParser())
    return parser.parse_args(case.split())


def parse(case: str) -> tuple[RunSpec, RankLayout]:
    run = run_of(options := options_of(case))
    (layout,) = layouts_of(run, **given_sizes(options))
    return run, layout


def traced_peaks() -> dict[str, int]:
    """In bytes, of the busiest traced rank."""
    return json.loads(PEAKS.read_text())["peak_bytes"] if PEAKS.exists() else {}


def traced_steps() -> dict[str, int]:
    """For the cases with a budget: the checkpoint level that the first rank chose."""
    return json.loads(PEAKS.read_text()).get("budget_steps", {}) if PEAKS.exists() else {}


def planned_step(case: str) -> int | None:
    return peak_of(*parse(case)).checkpoints.level


def errors(cases: list[str]) -> dict[str, float]:
    """Of the planner's peak in the update, relative to the traced one."""
    traced = traced_peaks()
    return {case: sum(peak_of(*parse(case), rollout=False).parts) / traced[case] - 1 for case in cases}

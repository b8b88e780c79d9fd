"""The iterations on which the planner is compared with traces, as arguments of `vlkernels plan`.

`benchmarks.trace.plan_iterations` makes the traces.
"""

import json
from dataclasses import replace
from math import inf
from pathlib import Path

from instruments.plan_cases import options_of, parse
from vlkernels.cli.plan_options import run_of
from vlkernels.planner.iteration import decoding
from vlkernels.planner.layouts import RankLayout
from vlkernels.planner.report import make_plan
from vlkernels.planner.run import Rates, RunSpec
from vlkernels.planner.search import peak_of, seconds_of

TRACES = Path(__file__).parents[1] / "benchmarks" / "results" / "traced-iterations.json"

# Assumed of an H100, for the seconds that traced counts suggest. An op's time is within a CUDA graph.
FLOPS_PER_SECOND, BYTES_PER_SECOND, SECONDS_PER_OP = 600e12, 2.7e12, 2e-6
PARALLEL_EFFICIENCY = 0.9  # of the passes, under context parallelism

_TRL, _FRAMES = "--trainer trl --model", "--max-pixels 501760 --frames"

# The formulas were written with these traces in view.
SEEN = [
    f"{_TRL} 2B --lora-rank 32 --frames 64 --max-pixels 501760 --cp 1 --ddp",
    f"{_TRL} 2B --gpus 4 --gpu-memory 24 --lora-rank 16 --frames 96 --max-pixels 501760 --completion-tokens 1k --cp 2",
    f"{_TRL} 2B --gpus 2 --gpu-memory 16 --lora-rank 8 --frames 160 --max-pixels 501760 --beta 0.04 --cp 1 --ddp",
    f"{_TRL} 2B --gpu-memory 40 --frames 32 --group 8 --prompts-per-video 4 --completion-tokens 512 --cp 1",
    f"{_TRL} 4B --gpus 2 --gpu-memory 24 --lora-rank 16 {_FRAMES} 256 --group 8 --completion-tokens 300 --cp 2",
    f"{_TRL} 32B --gpus 16 --lora-rank 16 --frames 40 --max-pixels 360p --group 12 --completion-tokens 400 --cp 1",
    f"{_TRL} Qwen3.5-2B --gpus 4 --gpu-memory 40 --lora-rank 32 {_FRAMES} 100 --completion-tokens 256 --cp 1",
]

# No formula was changed for these. A run that leads to a change moves up, and a new one takes its place.
HELD_OUT = [
    f"{_TRL} 4B --gpus 4 --gpu-memory 48 --lora-rank 64 {_FRAMES} 120 --group 32 --completion-tokens 600 --cp 1 --ddp",
    f"{_TRL} 4B --gpus 16 --train-tower --images 6 --resolution 1080p --group 8 --completion-tokens 2k --cp 1",
    f"{_TRL} 8B --gpus 4 --gpu-memory 24 --lora-rank 8 {_FRAMES} 48 --group 8 --completion-tokens 200 --cp 1",
    f"{_TRL} 2B --gpus 2 --lora-rank 8 {_FRAMES} 48 --prompts-per-video 3 --beta 0.01 --cp 2 --ddp",
    f"{_TRL} 2B --gpus 4 --gpu-memory 32 {_FRAMES} 80 --group 12 --completion-tokens 320 --cp 1",
    f"{_TRL} Qwen3.5-0.8B --lora-rank 8 {_FRAMES} 32 --group 24 --completion-tokens 160 --cp 1 --ddp",
    f"{_TRL} Qwen2.5-VL-3B --gpu-memory 40 --lora-rank 16 {_FRAMES} 64 --group 8 --completion-tokens 700 --cp 1 --ddp",
]

# The reference workload on 8 GPUs in several layouts, by its completions' length. These are held out too.
REFERENCE = {
    tokens: f"{_TRL} 8B --lora-rank 32 {_FRAMES} 180 --completion-tokens {tokens}" for tokens in (124, 1000, 8000)
}
LAYOUTS = ["--cp 1 --ddp", "--cp 1", "--cp 2", "--cp 4", "--cp 2 --ddp", "--cp 8", "--cp 4 --ddp", "--cp 8 --ddp"]
ALL = SEEN + HELD_OUT + [f"{workload} {layout}" for layout in LAYOUTS for workload in REFERENCE.values()]


def stored_traces() -> dict[str, dict[str, int]]:
    return json.loads(TRACES.read_text()) if TRACES.exists() else {}


def planned_counts(run: RunSpec, layout: RankLayout) -> dict[str, float]:
    """Count as a trace does. The FLOPs are the seconds of the passes, at one FLOP a second and free traffic."""
    used = peak_of(run, layout, filled=True)
    seconds = seconds_of(replace(run, rates=Rates(1e-12, inf, inf, inf, inf)), layout, used)
    steps = decoding(run, layout, used.kept)
    counts = {"flops": seconds.prefill + seconds.update, "step_bytes": steps.bytes, "step_ops": steps.ops}
    return counts | {"peak": sum(used.parts), "kept": used.kept is not None}


def errors(case: str) -> dict[str, float]:
    """Return the planner's errors, relative to the stored trace."""
    planned, traced = planned_counts(*parse(case)), stored_traces()[case]
    return {name: planned[name] / traced[name] - 1 for name in ("flops", "step_bytes", "peak")}


def traced_seconds(workload: str) -> dict[str, float]:
    """Estimate an iteration in each traced layout, from its counts alone."""
    seconds = {}
    for layout in LAYOUTS:
        if trace := stored_traces().get(f"{workload} {layout}"):
            rate = FLOPS_PER_SECOND * (1 if layout.split()[1] == "1" else PARALLEL_EFFICIENCY)
            steps = trace["step_bytes"] / BYTES_PER_SECOND + trace["step_ops"] * SECONDS_PER_OP
            seconds[layout] = trace["flops"] / rate + steps
    return seconds


def first_choice(workload: str) -> str:
    """Return the layout that the planner puts first, as in `LAYOUTS`."""
    layout = make_plan(run_of(options_of(workload)), {}, None, []).entries[0].layout
    return f"--cp {layout.cp}" + " --ddp" * layout.ddp

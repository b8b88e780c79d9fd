"""Everything that needs a GPU, offline, from the checkout, within nine minutes.

Run: python -m benchmarks.gpu [--out FOLDER] [--smoke]
The headline comes first. Each stage is a process of its own and writes its results as it goes. Time that a stage
leaves over passes to the later ones.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.report import headline

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
GPU_TESTS = [
    "ops",
    *(f"integrations/hf/test_{name}.py" for name in ("logprobs", "forward", "sample_group", "decoding", "fused")),
    "runtime/test_budget.py",
]
FIRST_TESTS = ["ops/attention/test_gpu.py", "distributed/test_one_device.py"]
# These need no GPU, or have run already.
SKIPPED_TESTS = [f"--ignore=tests/{path}" for path in ("ops/test_compiled.py", "ops/test_launcher.py", FIRST_TESTS[0])]
# Every kernel in bf16, which takes attention through wgmma and TMA, accumulating and not.
SANITIZED = "tests/ops/test_checks.py::test_sound_kernels_pass_in_every_variant[bfloat16]"
OUR_KERNELS = (
    "^(attention|add_layer_norm|rotary|gelu|swiglu|logprob|place_rows|merge|decode|common_pages)_.*kernel$|pack_frames"
)
REPORT = "vlkernels-gpu-report.json"
_LOG_TAIL = 20_000  # characters of each stage's log that go into the report


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str] | None  # None if its tool is absent
    ends_by: int  # seconds from the start
    may_run_out: bool = False  # what it has written by then is enough
    environment: dict[str, str] = field(default_factory=dict)


def stages(out: Path, smoke: bool) -> list[Stage]:
    flags, interpreted = (["--smoke"], {"TRITON_INTERPRET": "1"}) if smoke else ([], {})
    workers = [] if smoke else ["-n", str(max(1, min(8, (os.cpu_count() or 1) // 2)))]
    sanitizer = None if smoke else shutil.which("compute-sanitizer")

    def tests(*files: str, in_smoke: str) -> list[str]:
        return [*PYTEST, *(f"tests/{file}" for file in files), *workers, *["-k", in_smoke] * smoke]

    def suite(name: str, ends_by: int, *files: str, only: str = "", may_run_out: bool = True) -> Stage:
        paths = [f"benchmarks/timing/test_{file}.py" for file in files]
        return Stage(name, [*PYTEST, *paths, "-k", only, f"--results={out / name}.json", *flags], ends_by, may_run_out)

    def sanitized(tool: str, ends_by: int) -> Stage:
        options = [f"--tool={tool}", "--error-exitcode=1", "--kernel-name", f"regex={OUR_KERNELS}"]
        command = [*PYTEST, SANITIZED, "tests/ops/test_pack_frames.py::test_same_bits_as_the_processor"]
        # Without the allocator's cache, or an overrun lands in its own block.
        return Stage(
            tool, sanitizer and [sanitizer, *options, *command], ends_by, True, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        )

    # Its findings would steer the later stages, which are to show the defaults.
    doctors = {"VLKERNELS_CACHE_DIR": str(out / "doctor")} | interpreted
    sweep = [sys.executable, "-m", "benchmarks.timing.sweep", f"--results={out}/sweep.json", *flags]
    return [
        Stage("correctness", tests(*FIRST_TESTS, in_smoke="reference_group and auto"), 80),
        suite("group", 115, "attention", only="group and not flex", may_run_out=False),
        suite("update", 205, "update", only="step", may_run_out=False),
        suite("lengths", 250, "attention", "first_use", only="not group and not flex"),
        Stage("build", [sys.executable, "csrc/build.py"], 270),
        Stage(
            "tests",
            tests(*GPU_TESTS, in_smoke="head_sizes and 72-triton or same_bits_as and native") + SKIPPED_TESTS,
            360,
        ),
        Stage("doctor", [sys.executable, "-m", "vlkernels", "doctor"], 390, True, doctors),
        sanitized("memcheck", 415),
        sanitized("racecheck", 440),
        suite("others", 480, "tower", "decode", "packing", "ring", "sampling"),
        Stage("sweep", sweep, 505, True, interpreted),
        suite("flex", 530, "attention", only="flex"),
    ]


def run(stage: Stage, out: Path, seconds: float | None, smoke: bool) -> str:
    if stage.command is None:
        return "absent"
    environment = os.environ | {"VLKERNELS_CACHE_DIR": str(out), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if smoke:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    with open(out / f"{stage.name}.log", "w") as log:
        process = subprocess.Popen(
            stage.command, cwd=ROOT, env=environment | stage.environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        return "passed" if process.wait(seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # the stage's own session, with its workers
            process.wait()


def run_stages(chosen: list[Stage], out: Path, smoke: bool, start: float) -> dict[str, dict[str, Any]]:
    """Each stage's status, time, results and log. The report is rewritten after each."""
    report: dict[str, dict[str, Any]] = {}
    for stage in chosen:
        results, log, began = out / f"{stage.name}.json", out / f"{stage.name}.log", time.monotonic()
        for earlier in (results, log):
            earlier.unlink(missing_ok=True)
        status = run(stage, out, None if smoke else stage.ends_by - (began - start), smoke)
        report[stage.name] = {
            "status": status,
            "is_fault": status == "failed" or (status == "ran out of time" and not stage.may_run_out),
            "seconds": round(time.monotonic() - began),
            **(json.loads(results.read_text()) if results.exists() else {}),
            "log": log.read_text(errors="replace")[-_LOG_TAIL:] if log.exists() else "",
        }
        (out / REPORT).write_text(json.dumps(report, indent=1))
        print(f"{stage.name}: {status} ({report[stage.name]['seconds']} s)", flush=True)
    return report


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-results")
    parser.add_argument("--smoke", action="store_true", help="run the same stages on the CPU, at tiny sizes")
    options = parser.parse_args()
    if not options.smoke and not torch.cuda.is_available():
        sys.exit("there is no CUDA device here; add --smoke to check the stages on the CPU")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)

    report = run_stages(stages(out, options.smoke), out, options.smoke, start)
    print("\n" + headline([row for name in ("group", "update", "lengths") for row in report[name].get("rows", [])]))
    print(f"\nTo share these results, send {out / REPORT}")
    if faults := [name for name, stage in report.items() if stage["is_fault"]]:
        sys.exit(f"{', '.join(faults)} did not pass; each stage's log is in {out}")


if __name__ == "__main__":
    main()

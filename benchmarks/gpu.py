"""Everything that needs a GPU, offline, from the checkout, within nine minutes.

Run: python -m benchmarks.gpu [--out FOLDER] [--smoke] [--all] [--stages NAME ...]
The headline comes first. Each stage is a process of its own and writes its results as it goes. Time that a stage
leaves over passes to the later ones. One whose time no longer fits is left for a second run, with --stages.
With --all there is no limit on the whole, and every stage runs.
"""

import argparse
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

# Nothing here imports a package that `missing_packages` may have to name.
from benchmarks.report import headline, memory_table

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
GPU_TESTS = [
    "ops",
    *(f"backends/transformers/test_{name}.py" for name in ("logprobs", "forward", "fused")),
    "generation",
    "runtime/test_budget.py",
]
FIRST_TESTS = ["ops/attention/test_gpu.py", "distributed/test_one_device.py"]
# These need no GPU, or have run already.
SKIPPED_TESTS = [f"--ignore=tests/{path}" for path in ("ops/test_compiled.py", "ops/test_launcher.py", FIRST_TESTS[0])]
FLA_TESTS = ["test_the_librarys_kernels", "test_a_model_checks_the_library"]
# Every kernel in bf16, which takes attention through wgmma and TMA, accumulating and not.
SANITIZED = "tests/ops/test_checks.py::test_sound_kernels_pass_in_every_variant[bfloat16]"
OUR_KERNELS = (
    "^(attention|add_layer_norm|rotary|gelu|swiglu|logprob|place_rows|merge|decode|common_pages|step_lora)_.*kernel$"
    "|pack_frames"
)
TEST_PACKAGES = ["pytest", "pytest-xdist", "pytest-benchmark", "hypothesis", "prefix-grouper"]
HEADLINE_STAGES = ("group", "iteration", "sampling")
TIME_LIMIT = 535  # seconds
LEFT_OVER = "left for a second run"
REPORT = "vlkernels-gpu-report.json"
_LOG_TAIL = 20_000  # characters of each stage's log that go into the report

Report = dict[str, dict[str, Any]]  # by stage


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str] | None  # None if its tool is absent
    seconds: int  # the least that it is given
    may_run_out: bool = False  # what it has written by then is enough
    environment: dict[str, str] = field(default_factory=dict)


def is_installed(requirement: str) -> bool:
    return any(metadata.distributions(name=re.split(r"[^\w.-]", requirement)[0]))


def missing_packages() -> list[str]:
    """Lists what the stages import and this Python lacks. No stage decodes a video, so PyAV is not needed."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needed = [requirement.partition(";")[0] for requirement in declared if not re.match(r"av\b", requirement)]
    return [requirement for requirement in needed + TEST_PACKAGES if not is_installed(requirement)]


def stages(out: Path, smoke: bool) -> list[Stage]:
    flags, interpreted = (["--smoke"], {"TRITON_INTERPRET": "1"}) if smoke else ([], {})
    workers = [] if smoke else ["-n", str(max(1, min(8, (os.cpu_count() or 1) // 2)))]
    sanitizer = None if smoke else shutil.which("compute-sanitizer")

    def tests(*files: str, in_smoke: str) -> list[str]:
        return [*PYTEST, *(f"tests/{file}" for file in files), *workers, *["-k", in_smoke] * smoke]

    def suite(name: str, seconds: int, *files: str, only: str = "", may_run_out: bool = True) -> Stage:
        paths = [f"benchmarks/timing/test_{file}.py" for file in files]
        return Stage(name, [*PYTEST, *paths, "-k", only, f"--results={out / name}.json", *flags], seconds, may_run_out)

    def sanitized(tool: str, seconds: int) -> Stage:
        options = [f"--tool={tool}", "--error-exitcode=1", "--kernel-name", f"regex={OUR_KERNELS}"]
        command = [*PYTEST, SANITIZED, "tests/ops/test_pack_frames.py::test_same_bits_as_the_processor"]
        # Without the allocator's cache, or an overrun lands in its own block.
        return Stage(
            tool, sanitizer and [sanitizer, *options, *command], seconds, True, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        )

    # Its findings would steer the later stages, which are to show the defaults.
    doctors = {"VLKERNELS_CACHE_DIR": str(out / "doctor")} | interpreted
    sweep = [sys.executable, "-m", "benchmarks.timing.sweep", f"--results={out}/sweep.json", *flags]
    others = tests(*GPU_TESTS, in_smoke="head_sizes and 72-triton or same_bits_as and native") + SKIPPED_TESTS
    if not is_installed("fla-core"):
        others += [f"--deselect=tests/ops/test_delta_net.py::{test}" for test in FLA_TESTS]
    return [
        Stage("correctness", tests(*FIRST_TESTS, in_smoke="reference_group and auto"), 80),
        suite("group", 40, "attention", only="group and not flex", may_run_out=False),
        suite("iteration", 330, "iteration", only="not videos", may_run_out=False),
        suite("sampling", 70, "sampling", only="8b", may_run_out=False),
        suite("update", 150, "update", only="step or memory", may_run_out=False),
        suite("lengths", 100, "attention", "first_use", only="not group and not flex"),
        Stage("build", [sys.executable, "csrc/build.py"], 20),
        Stage("tests", others, 90),
        Stage("doctor", [sys.executable, "-m", "vlkernels", "doctor"], 30, True, doctors),
        sanitized("memcheck", 25),
        sanitized("racecheck", 25),
        suite("others", 40, "tower", "decode", "packing", "ring", "sampling", only="not 8b"),
        Stage("sweep", sweep, 25, True, interpreted),
        suite("flex", 25, "attention", only="flex"),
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


def run_stages(
    chosen: list[Stage], out: Path, smoke: bool, start: float, earlier: Report | None = None, limit: float = TIME_LIMIT
) -> Report:
    """Gives each stage's status, time, results and log. The report is rewritten after each."""
    report, deadline = dict(earlier or {}), 0.0  # in seconds from the start
    for stage in chosen:
        results, log, began = out / f"{stage.name}.json", out / f"{stage.name}.log", time.monotonic()
        for stale in (results, log):
            stale.unlink(missing_ok=True)
        elapsed = began - start
        if stage.command and not smoke and elapsed + stage.seconds > limit:
            status = LEFT_OVER
        else:
            deadline = min(max(deadline, elapsed) + stage.seconds, limit)
            status = run(stage, out, None if smoke else deadline - elapsed, smoke)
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
    parser.add_argument("--all", action="store_true", help="leave no stage for a second run; up to 18 minutes")
    names = [stage.name for stage in stages(ROOT, smoke=True)]
    parser.add_argument("--stages", nargs="+", choices=names, help="run only these, and add them to the report")
    options = parser.parse_args()
    if missing := missing_packages():
        sys.exit(f"some packages are missing; run: {shlex.join([sys.executable, '-m', 'pip', 'install', *missing])}")
    if not is_installed("fla-core"):
        print("fla-core is not installed, so the tests of its kernels are left out", flush=True)

    import torch

    if not options.smoke and not torch.cuda.is_available():
        sys.exit("there is no CUDA device here; add --smoke to check the stages on the CPU")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)

    chosen = [stage for stage in stages(out, options.smoke) if stage.name in (options.stages or names)]
    earlier = json.loads((out / REPORT).read_text()) if options.stages and (out / REPORT).exists() else None
    report = run_stages(chosen, out, options.smoke, start, earlier, math.inf if options.all else TIME_LIMIT)
    rows = [row for name in (*HEADLINE_STAGES, "update", "lengths") for row in report.get(name, {}).get("rows", [])]
    print(f"\n{headline(rows)}\n\n{memory_table(rows)}")
    if left := [name for name, stage in report.items() if stage["status"] == LEFT_OVER]:
        print(f"\nFor the rest, run: python -m benchmarks.gpu --out {shlex.quote(str(out))} --stages {' '.join(left)}")
    print(f"\nTo share these results, send {out / REPORT}")
    if faults := [name for name, stage in report.items() if stage["is_fault"]]:
        sys.exit(f"{', '.join(faults)} did not pass; each stage's log is in {out}")


if __name__ == "__main__":
    main()

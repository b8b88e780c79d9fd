"""Everything that needs a GPU, offline, from the checkout, within nine minutes.

Run: python -m benchmarks.gpu [--out FOLDER] [--smoke]
Each stage writes its results as it goes. Time that a stage leaves over passes to the later ones.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
GPU_TESTS = [
    "attention",
    "gpu",
    "fused_kernels",
    "rows",
    "pack_frames",
    "logprobs",
    "forward",
    "tiled_mlp",
    "decode",
    "sample_group",
]


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str] | None  # None if its tool is absent
    ends_by: int  # seconds from the start
    may_run_out: bool = False  # what it has written by then is enough
    interpreted: bool = False  # in a smoke run


def stages(out: Path, smoke: bool) -> list[Stage]:
    flags = ["--smoke"] if smoke else []
    workers = ["-n", str(max(1, min(8, (os.cpu_count() or 1) // 2)))]
    tests = [*PYTEST, *(f"tests/test_{name}.py" for name in GPU_TESTS)]
    kernel_tests = [
        *tests,
        "-k",
        "head_sizes and 72-triton or within_twice_pytorchs_error_in_both and dtype1 or same_bits_as and native "
        "or unshared and 72-2-triton",
    ]
    sanitizer = None if smoke else shutil.which("compute-sanitizer")

    def suite(name: str, *files: str) -> list[str]:
        return [*PYTEST, *(f"benchmarks/test_{file}.py" for file in files), f"--results={out / name}.json", *flags]

    return [
        Stage("build", [sys.executable, "csrc/build.py"], 30),
        Stage("tests", kernel_tests if smoke else [*tests, *workers], 150),
        Stage("doctor", [sys.executable, "-m", "vlkernels", "doctor"], 200, interpreted=True),
        Stage("model", suite("model", "tower", "update"), 340),
        Stage("kernels", suite("kernels", "decode", "attention", "packing", "ring", "sampling"), 450, may_run_out=True),
        Stage(
            "sanitizer", [sanitizer, "--error-exitcode=1", *kernel_tests] if sanitizer else None, 490, may_run_out=True
        ),
        Stage(
            "sweep", [sys.executable, "-m", "benchmarks.sweep", f"--results={out}/sweep.json", *flags], 530, True, True
        ),
    ]


def run(stage: Stage, out: Path, seconds: float | None, smoke: bool) -> str:
    if stage.command is None:
        return "absent"
    environment = os.environ | {"VLKERNELS_CACHE_DIR": str(out), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if stage.name == "sanitizer":
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or an overrun lands in the allocator's own block
    if smoke:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": str(int(stage.interpreted))}
    with open(out / "log.txt", "a") as log:
        print(f"\n==== {stage.name}", file=log, flush=True)
        process = subprocess.Popen(
            stage.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        return "passed" if process.wait(seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # the stage's own session, with its workers
            process.wait()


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
    (out / "log.txt").write_text("")

    summary, failed = {}, []
    for stage in stages(out, options.smoke):
        began = time.monotonic()
        status = run(stage, out, None if options.smoke else stage.ends_by - (began - start), options.smoke)
        summary[stage.name] = {"status": status, "seconds": round(time.monotonic() - began)}
        (out / "summary.json").write_text(json.dumps(summary, indent=2))
        print(f"{stage.name}: {status} ({summary[stage.name]['seconds']} s)", flush=True)
        if status == "failed" or (status == "ran out of time" and not stage.may_run_out):
            failed.append(stage.name)
    if failed:
        sys.exit(f"{', '.join(failed)} did not pass; see {out / 'log.txt'}")
    print(f"The results are in {out}")


if __name__ == "__main__":
    main()

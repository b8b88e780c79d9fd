"""How long `vlkernels plan` takes, from the start of its process, and whether that is under 2 seconds.

Run: python -m benchmarks.timing.plan_time
"""

import statistics
import subprocess
import sys
import time

BOUND_SECONDS, ROUNDS = 2.0, 5
CASES = [
    "--model 8B --lora-rank 32 --max-pixels 501760",
    "--model 32B --gpus 1024 --max-pixels 501760",
    "--model 30B-A3B --gpus 1024 --max-pixels 501760 --json",
    "--model 30B-A3B --gpus 960 --max-pixels 501760 --json",  # a count with many divisors, and so many layouts
    "--model 30B-A3B --gpus 960 --max-pixels 501760 --gpu-memory 4",  # and nothing fits
    "--model 235B-A22B --gpus 960 --max-pixels 501760 --lora-rank 32 --trainer verl-megatron",
    "--model 30B-A3B --gpus 960 --max-pixels 501760 --activation-budget 20 --json",
    "--model 30B-A3B --gpus 960 --max-pixels 501760 --activation-budget 20 --gpu-memory 4",
]


def seconds(case: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "vlkernels", "plan", *case.split()], check=True, capture_output=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    medians = {case: statistics.median(seconds(case) for _ in range(ROUNDS)) for case in CASES}
    print("| Arguments | Seconds |\n|---|---|")
    for case, median in medians.items():
        print(f"| `{case}` | {median:.2f} |")
    if max(medians.values()) > BOUND_SECONDS:
        sys.exit(f"a plan took over {BOUND_SECONDS:g} seconds")

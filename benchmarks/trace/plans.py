"""Traces the runs of `plan_cases`, with the flags that `vlkernels plan` prints, and stores their peaks.

Run: python -m benchmarks.trace.plans fsdp2
     python -m benchmarks.trace.plans trl
     .venv-hosts/verl/bin/python -m benchmarks.trace.plans verl
     .venv-hosts/swift/bin/python -m benchmarks.trace.plans megatron
"""

import json
import sys
import warnings
from argparse import ArgumentParser
from importlib import import_module
from importlib.metadata import version

from instruments.plan_cases import HELD_OUT, PEAKS, SEEN, parse, traced_peaks, traced_steps
from vlkernels.planner.run import GIB

_DRIFT = 0.01  # by which a stored peak may differ from a new trace
_LIBRARIES = {
    "fsdp2": ("torch", "transformers", "peft"),
    "trl": ("torch", "transformers", "peft", "accelerate"),
    "verl": ("torch", "transformers", "peft", "verl"),
    "megatron": ("torch", "ms-swift", "megatron-core", "mcore-bridge"),
}


def _store(trainer: str, case: str, peak: int, step: int | None) -> None:
    stored = json.loads(PEAKS.read_text()) if PEAKS.exists() else {}
    versions = stored.get("versions", {}) | {trainer: {name: version(name) for name in _LIBRARIES[trainer]}}
    peaks, steps = traced_peaks() | {case: peak}, traced_steps() | {case: step}
    content = {
        "commands": [line.removeprefix("Run:").strip() for line in __doc__.splitlines()[2:]],
        "versions": versions,
        "peak_bytes": {case: peaks[case] for case in SEEN + HELD_OUT if case in peaks},
        "budget_steps": {case: steps[case] for case in SEEN + HELD_OUT if steps.get(case) is not None},
    }
    PEAKS.write_text(json.dumps(content, indent=2) + "\n")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=_LIBRARIES)
    parser.add_argument("words", nargs="*", help="only the cases that hold all of these, such as 2B")
    parser.add_argument("--missing", action="store_true", help="only the cases without a stored peak")
    parser.add_argument("--check", action="store_true", help="store nothing, and fail if a stored peak is stale")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "vlkernels")  # a fallback would trace the stock path
    cases = [
        case
        for case in SEEN + HELD_OUT
        if parse(case)[0].trainer.name == options.trainer and all(word in case for word in options.words)
    ]
    if not cases:
        sys.exit(f"no {options.trainer} case holds {options.words}")
    trace_of = import_module(
        "benchmarks.trace.plan_megatron" if options.trainer == "megatron" else "instruments.fsdp2_runs"
    ).trace_of
    for case in [case for case in cases if not (options.missing and case in traced_peaks())]:
        peak, step, _ = trace_of(*parse(case))
        print(f"{peak / GIB:7.2f} GiB  {case}", flush=True)
        if not options.check:
            _store(options.trainer, case, peak, step)
        elif abs(peak / traced_peaks()[case] - 1) > _DRIFT or step != traced_steps().get(case):
            sys.exit(f"{PEAKS.name} has another peak or budget step for it; run this again without --check")


if __name__ == "__main__":
    main()

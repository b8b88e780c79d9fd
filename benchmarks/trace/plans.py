"""Traces the runs of `plan_cases`, with the flags that `vlkernels plan` prints, and stores their peaks.

Run: python -m benchmarks.trace.plans fsdp2
     .venv-hosts/swift/bin/python -m benchmarks.trace.plans megatron
"""

import json
import sys
import warnings
from argparse import ArgumentParser
from importlib import import_module
from importlib.metadata import version

from instruments.plan_cases import HELD_OUT, PEAKS, SEEN, parse, traced_peaks
from vlkernels.planner.run import FSDP2, GIB, MEGATRON

_DRIFT = 0.01  # by which a stored peak may differ from a new trace
_TRACERS = {FSDP2: "instruments.fsdp2_example", MEGATRON: "benchmarks.trace.plan_megatron"}
_LIBRARIES = {
    FSDP2: ("torch", "transformers", "peft"),
    MEGATRON: ("torch", "ms-swift", "megatron-core", "mcore-bridge"),
}


def _store(trainer: str, case: str, peak: int) -> None:
    stored = json.loads(PEAKS.read_text()) if PEAKS.exists() else {}
    versions = stored.get("versions", {}) | {trainer: {name: version(name) for name in _LIBRARIES[trainer]}}
    peaks = traced_peaks() | {case: peak}
    content = {
        "commands": [line.removeprefix("Run:").strip() for line in __doc__.splitlines()[2:]],
        "versions": versions,
        "peak_bytes": {case: peaks[case] for case in SEEN + HELD_OUT if case in peaks},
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
        if parse(case)[0].trainer == options.trainer and all(word in case for word in options.words)
    ]
    if not cases:
        sys.exit(f"no {options.trainer} case holds {options.words}")
    peak_of = import_module(_TRACERS[options.trainer]).peak_of
    for case in [case for case in cases if not (options.missing and case in traced_peaks())]:
        peak = peak_of(*parse(case))
        print(f"{peak / GIB:7.2f} GiB  {case}", flush=True)
        if not options.check:
            _store(options.trainer, case, peak)
        elif abs(peak / traced_peaks()[case] - 1) > _DRIFT:
            sys.exit(f"{PEAKS.name} has {traced_peaks()[case] / GIB:.2f} GiB for it; run this again without --check")


if __name__ == "__main__":
    main()

"""Traces the whole iterations of `iteration_cases`, stores their counts, and prints the planner's errors.

Run: python -m benchmarks.trace.plan_iterations            # the errors against the stored traces
     python -m benchmarks.trace.plan_iterations --trace    # trace again first; --missing traces only new cases
"""

import json
import warnings
from argparse import ArgumentParser
from math import nan
from time import process_time

from benchmarks.trace.tables import header, row
from instruments.iteration_cases import (
    ALL,
    REFERENCE,
    SEEN,
    TRACES,
    errors,
    first_choice,
    stored_traces,
    traced_seconds,
)
from instruments.plan_cases import parse
from vlkernels.planner.run import GIB


def _trace(cases: list[str]) -> None:
    from instruments.planned_iterations import trace_iteration

    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "vlkernels")  # a fallback would trace the stock path
    for case in cases:
        started = process_time()
        traces = stored_traces() | {case: trace_iteration(*parse(case))._asdict()}
        lines = [f"  {json.dumps(name)}: {json.dumps(traces[name])}" for name in ALL if name in traces]
        TRACES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        print(f"Traced in {process_time() - started:.0f} CPU seconds: {case}", flush=True)


def _print_errors() -> None:
    traces = stored_traces()
    for title, cases in (("Seen", SEEN), ("Held out", [case for case in ALL if case not in SEEN])):
        header(title, "Prompts kept", "TFLOP", "Error", "Decoding (TB)", "Error", "Peak (GiB)", "Error")
        for case in filter(traces.__contains__, cases):
            trace, cells = traces[case], []
            for (name, error), unit in zip(errors(case).items(), (1e12, 1e12, GIB), strict=True):
                cells += [trace[name] / unit, f"{error:+.1%}"]
            row(f"`{case}`", "yes" if trace["kept"] else "no", *cells)
        print()
    header("New tokens", "First choice", "Its traced estimate (s)", "The best (s)", "Over the best", "Layouts traced")
    for tokens, workload in REFERENCE.items():
        choice, seconds = first_choice(workload), traced_seconds(workload)
        own, best = seconds.get(choice, nan), min(seconds.values(), default=nan)
        row(tokens, f"`{choice}`", own, best, f"{own / best - 1:+.1%}", len(seconds))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="trace only the cases that hold all of these, such as 2B")
    parser.add_argument("--trace", action="store_true")
    parser.add_argument("--missing", action="store_true")
    options = parser.parse_args()
    if options.trace or options.missing:
        cases = [case for case in ALL if all(word in case for word in options.words)]
        _trace([case for case in cases if not (options.missing and case in stored_traces())])
    _print_errors()


if __name__ == "__main__":
    main()

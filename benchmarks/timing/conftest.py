import os
import traceback
from functools import partial
from pathlib import Path

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import pytest

from benchmarks.report import table
from benchmarks.timing.peers import Unavailable
from benchmarks.timing.results import DEVICE, Results, quantiles, relative_errors
from vlkernels.doctor.measure import timed

_RESULTS = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--smoke", action="store_true", help="tiny sizes, to check that the benchmarks run")
    parser.addoption("--results", type=Path, help="the JSON file to write")


@pytest.fixture(scope="session")
def results(pytestconfig):
    pytestconfig.stash[_RESULTS] = Results(pytestconfig.getoption("results"), pytestconfig.getoption("smoke"))
    return pytestconfig.stash[_RESULTS]


@pytest.fixture(scope="session")
def sized(pytestconfig):
    """sized(smoke=, cpu=, gpu=) picks the value for this run."""
    scale = "smoke" if pytestconfig.getoption("smoke") else "gpu" if DEVICE.type == "cuda" else "cpu"
    return lambda **values: values[scale]


@pytest.fixture
def compare(benchmark, results, sized):
    """Times several implementations of one case in turn, round after round, so that drift hits them all alike.

    `entries` maps each name to a function that returns the work to time. pytest-benchmark times the first, and the
    others run between its rounds. `scales` maps a name to how many times its work makes up the whole case.

    With a `tolerance`, each work returns a dict of tensors, which must equal the baseline's to that relative error.
    Each row is written after its first call, and again after each round.
    """

    def run(case, entries, baseline=None, rounds=9, scales=None, tolerance=None, **notes):
        works, rows, errors = _prepared(case, entries, baseline if tolerance else None, tolerance, results, notes)
        if not works:
            assert not errors, errors
            pytest.skip("no implementation runs here")
        ours, *peers = works
        seconds, scales = {name: [] for name in works}, scales or {}

        def measure(name):
            seconds[name].append(timed(works[name], DEVICE)[1] * scales.get(name, 1))

        def write(name):
            if not (values := seconds[name]):
                return
            fields = {"seconds": quantiles(values), "rounds": len(values)}
            if name != baseline and (pairs := list(zip(seconds.get(baseline, []), values, strict=False))):
                fields |= {"baseline": baseline, "speedup": quantiles([theirs / own for theirs, own in pairs])}
            rows[name](**fields, **({"note": f"one part timed, times {scales[name]}"} if name in scales else {}))

        def between_rounds():
            write(ours)
            for name in peers:
                measure(name)
                write(name)

        benchmark.group, benchmark.name = case, ours
        benchmark.pedantic(partial(measure, ours), setup=between_rounds, rounds=sized(smoke=1, cpu=rounds, gpu=rounds))
        for name in works:
            write(name)
        assert not errors, errors

    return run


def _prepared(case, entries, reference, tolerance, results, notes):
    """Gives each entry's work, warmed up, and its row. One that breaks does not cost the others their figures."""
    works, rows, outputs, errors = {}, {}, {}, {}
    for name, prepare in entries.items():
        try:
            work = prepare()
            output, seconds = timed(work, DEVICE)
        except Unavailable as reason:
            results.add(case=case, name=name, skipped=str(reason))
        except Exception:
            errors[name] = traceback.format_exc()
            results.add(case=case, name=name, failed=errors[name].splitlines()[-1])
        else:
            works[name], outputs[name] = work, output if reference else None
            rows[name] = results.started(case=case, name=name, first_call_seconds=round(seconds, 4), **notes)
    for name in [name for name in works if name != reference] if reference in works else ():
        found = relative_errors(outputs[name], outputs[reference])
        rows[name](errors=found)
        if not found or not all(error <= tolerance for error in found.values()):
            errors[name] = f"its results differ from those of {reference} by {found}"
            rows[name](failed=errors[name])
    return works, rows, errors


def pytest_terminal_summary(terminalreporter, config):
    if _RESULTS in config.stash:
        terminalreporter.write_line(table(config.stash[_RESULTS].rows))

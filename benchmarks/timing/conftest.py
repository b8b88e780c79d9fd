import os
import traceback
from functools import partial
from pathlib import Path

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", DO_NOT_TRACK="1")

import numpy as np
import pytest

from benchmarks.report import table
from benchmarks.timing.peers import Unavailable
from benchmarks.timing.results import DEVICE, Results, quantiles
from vlkernels.measure import timed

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
    """

    def run(case, entries, baseline=None, rounds=9, scales=None, **notes):
        works, errors = _prepared(case, entries, results)
        if not works:
            assert not errors, errors
            pytest.skip("no implementation runs here")
        ours, *peers = works
        seconds = {name: [] for name in peers}

        def time_peers():
            for name in peers:
                seconds[name].append(timed(works[name], DEVICE)[1])

        benchmark.group, benchmark.name = case, ours
        rounds = sized(smoke=1, cpu=rounds, gpu=rounds)
        benchmark.pedantic(partial(timed, works[ours], DEVICE), setup=time_peers, rounds=rounds)
        seconds[ours], scales = benchmark.stats.stats.data, scales or {}
        seconds = {name: np.array(seconds[name]) * scales.get(name, 1) for name in works}
        for name, values in seconds.items():
            row = {"case": case, "name": name, "seconds": quantiles(values), "rounds": rounds, **notes}
            if baseline in seconds and name != baseline:
                row |= {"baseline": baseline, "speedup": quantiles(seconds[baseline] / values)}
            results.add(**row, **({"note": f"one part timed, times {scales[name]}"} if name in scales else {}))
        assert not errors, errors

    return run


def _prepared(case, entries, results):
    """The work of each entry that runs, warmed up. One that breaks does not cost the others their figures."""
    works, errors = {}, {}
    for name, prepare in entries.items():
        try:
            work = prepare()
            work()
            works[name] = work
        except Unavailable as reason:
            results.add(case=case, name=name, skipped=str(reason))
        except Exception:
            errors[name] = traceback.format_exc()
            results.add(case=case, name=name, failed=errors[name].splitlines()[-1])
    return works, errors


def pytest_terminal_summary(terminalreporter, config):
    if _RESULTS in config.stash:
        terminalreporter.write_line(table(config.stash[_RESULTS].rows))

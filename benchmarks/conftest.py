import os
from pathlib import Path

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", DO_NOT_TRACK="1")

import pytest
import torch

from benchmarks.peers import Unavailable
from benchmarks.results import DEVICE, Results, quantiles


def pytest_addoption(parser):
    parser.addoption("--smoke", action="store_true", help="tiny sizes, to check that the benchmarks run")
    parser.addoption("--results", type=Path, help="the JSON file to write")


@pytest.fixture(scope="session")
def results(pytestconfig):
    return Results(pytestconfig.getoption("results"), pytestconfig.getoption("smoke"))


@pytest.fixture(scope="session")
def sized(pytestconfig):
    """sized(smoke=, cpu=, gpu=) picks the value for this run."""
    scale = "smoke" if pytestconfig.getoption("smoke") else "gpu" if DEVICE.type == "cuda" else "cpu"
    return lambda **values: values[scale]


@pytest.fixture
def measure(benchmark, results, sized):
    """Times what `prepare()` returns. Rows of one `case` are peers. `times` scales a sample up to the whole case."""

    def run(case, name, prepare, rounds=7, times=1, **notes):
        try:
            work = prepare()
        except Unavailable as reason:
            results.add(case=case, name=name, skipped=str(reason))
            pytest.skip(f"{name}: {reason}")

        def finished_work():
            work()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()

        benchmark.group, benchmark.name = case, name
        benchmark.pedantic(finished_work, rounds=sized(smoke=1, cpu=rounds, gpu=rounds), warmup_rounds=1)
        seconds = [times * value for value in benchmark.stats.stats.data]
        results.add(case=case, name=name, seconds=quantiles(seconds), rounds=len(seconds), **notes)

    return run

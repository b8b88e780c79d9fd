"""Runs a function on real gloo ranks, each a process, and holds their communication to NCCL's rules."""

import multiprocessing
import pickle
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.nccl_rules import Recorder, check_nccl_rules

# Forking from a server that has done the imports starts a rank in milliseconds, with no threads inherited.
_context = multiprocessing.get_context("forkserver")
_running = []


def preload(*modules):
    """What the server imports. It starts with the first rank."""
    _context.set_forkserver_preload(list(modules))


preload("tests.conftest", "tests.support.models", "vlkernels.generation.sampling")


def recorder():
    """In a rank, its record so far."""
    return _running[0]


def run_ranks(world_size, function, *arguments, check=True):
    """Each rank's return value. With `check` off, a rank that died gives None."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            _context.Process(target=_main, args=(folder, rank, world_size, function, arguments))
            for rank in range(world_size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + 300
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in ranks if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung, "some ranks never ended"
        files = [folder / f"rank{rank}" for rank in range(world_size)]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else (None, None, None) for file in files]

    results, failures, calls = zip(*outcomes, strict=True)
    assert not any(failures), "\n".join(filter(None, failures))
    if check:
        assert None not in calls, f"a rank died; exit codes {[process.exitcode for process in ranks]}"
        check_nccl_rules(calls)
    return list(results)


def _main(folder, rank, world_size, function, arguments):
    # PyTorch makes its thread pool anew after a fork. Left to autograd's threads, two can race, and abort the rank.
    torch.set_num_threads(torch.get_num_threads())
    torch.manual_seed(0)
    warnings.filterwarnings("error", "vlkernels")
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=90))
    dist.barrier()  # no rank may leave while another is still connecting
    result = failure = None
    _running.append(Recorder())
    try:
        with recorder():
            result = function(rank, *arguments)
    except BaseException:
        failure = f"rank {rank}: {traceback.format_exc()}"
    (folder / f"rank{rank}").write_bytes(pickle.dumps((result, failure, recorder().calls)))

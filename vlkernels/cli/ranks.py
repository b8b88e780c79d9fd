"""Starting the demo's own ranks, or joining those that torchrun started."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

_TIMEOUT = timedelta(minutes=30)  # the other ranks wait this long at most while rank 0 loads or compares


def launched_world_size() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if "WORLD_SIZE" in os.environ and "RANK" in os.environ else None


@contextmanager
def joined(init_method: str | None = None) -> Iterator[torch.device]:
    """This process's device, inside its process group if it is one of several ranks."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if (world_size := launched_world_size() or 1) == 1:
        yield device
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method, _TIMEOUT, world_size, int(os.environ["RANK"]))
    yield device
    dist.barrier()
    dist.destroy_process_group()  # not after an error: it could wait for ranks that are waiting for this one


def start_ranks(count: int, run: Callable[[str], int]) -> int:
    """Run `run(init_method)` in `count` processes. When one fails, or this process ends, so do the others."""
    if 0 < torch.cuda.device_count() < count:
        raise ValueError(
            f"--cp {count} needs {count} GPUs, but there are {torch.cuda.device_count()}; "
            'ask for fewer, or set CUDA_VISIBLE_DEVICES="" to run on the CPU'
        )
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vlkernels.cli.demo"])  # imported once, not once per rank
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory() as folder:
        store = (Path(folder) / "store").as_uri()
        ranks = [context.Process(target=_rank_main, args=(run, rank, count, store)) for rank in range(count)]
        try:
            for process in ranks:
                process.start()
            while any(p.exitcode is None for p in ranks) and not any(p.exitcode for p in ranks):
                wait([process.sentinel for process in ranks if process.exitcode is None], timeout=1)
            codes = [process.exitcode or 0 for process in ranks]
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
    if min(codes) < 0:
        raise RuntimeError(f"rank {codes.index(min(codes))} was ended by signal {-min(codes)}; it may be out of memory")
    return max(codes)


def _rank_main(run: Callable[[str], int], rank: int, count: int, store: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    sys.exit(run(store))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)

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

from vlkernels.cli.errors import one_line

_TIMEOUT = timedelta(minutes=30)  # the other ranks wait this long at most while rank 0 loads or compares


def launched_world_size() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if "WORLD_SIZE" in os.environ and "RANK" in os.environ else None


@contextmanager
def joined(init_method: str | None = None) -> Iterator[torch.device]:
    """Yield this process's device, inside its process group if it is one of several ranks."""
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


def start_ranks(count: int, run: Callable[[str], None]) -> None:
    """Run `run(init_method)` in `count` processes. When one fails, or this process ends, so do the others."""
    if 0 < torch.cuda.device_count() < count:
        raise ValueError(
            f"--cp {count} needs {count} GPUs, but there are {torch.cuda.device_count()}; "
            'ask for fewer, or set CUDA_VISIBLE_DEVICES="" to run on the CPU'
        )
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vlkernels.cli.demo"])  # imported once, not once per rank
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [context.Process(target=_rank_main, args=(run, rank, count, folder)) for rank in range(count)]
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
            raise OSError(f"rank {codes.index(min(codes))} was ended by signal {-min(codes)}; it may be out of memory")
        if max(codes) > 0:  # the first error is the cause, and the later ones follow from it
            errors = folder / "errors"
            raise OSError(errors.read_text().splitlines()[0] if errors.exists() else "a rank failed")


def _rank_main(run: Callable[[str], None], rank: int, count: int, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    try:
        run((folder / "store").as_uri())
    except Exception as error:
        message = one_line(error)
        with open(folder / "errors", "a") as errors:
            print(message, file=errors)
        os._exit(1)  # at once: an orderly exit could wait for the other ranks


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)

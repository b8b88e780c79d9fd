"""Ranks that stay up and repeat one piece of work on request, so that pytest-benchmark can time it."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.timing.peers import Unavailable
from vlkernels.cli.processes import joined

Prepare = Callable[[torch.device], Callable[[], Any]]


@contextmanager
def rank_pool(count: int, prepare: Prepare) -> Iterator[Callable[[], None]]:
    """Yields a call that returns when every rank has run its work once. Each rank has one thread."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe() for _ in range(count)]
        ranks = [
            context.Process(target=_serve, args=(rank, count, folder, prepare, pipes[rank][1])) for rank in range(count)
        ]

        def wait_for_all() -> None:
            for pipe, _ in pipes:
                if reason := pipe.recv():
                    raise Unavailable(reason)

        def run() -> None:
            for pipe, _ in pipes:
                pipe.send(True)
            wait_for_all()

        try:
            for process, (_, their_end) in zip(ranks, pipes, strict=True):
                process.start()
                their_end.close()  # so that a rank's death ends `recv`
            wait_for_all()
            yield run
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()


def _serve(rank: int, count: int, folder: str, prepare: Prepare, pipe: Connection) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    with joined(f"file://{folder}/store") as device:
        try:
            work = prepare(device)
        except Unavailable as reason:
            pipe.send(str(reason))
            return
        pipe.send(None)
        while pipe.recv():
            work()
            if device.type == "cuda":
                torch.cuda.synchronize()
            pipe.send(None)

"""All the ranks of a group in one process, taking turns on one device. NCCL allows a device only one rank."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import torch

from vlkernels.distributed.communicator import Communicator


class _Mailbox(Communicator):
    def __init__(self, rank, size, mail, turn):
        self.rank, self.size, self._mail, self._turn = rank, size, mail, turn

    def post(self, sends, receives):
        for peer, tensor in sends.items():
            self._mail[self.rank, peer].put(tensor.clone())

        def wait():
            for peer, place in receives.items():
                queue = self._mail[peer, self.rank]
                self._turn.release()
                try:
                    message = queue.get(timeout=300)
                finally:
                    self._turn.acquire()
                assert (message.shape, message.dtype) == (place.shape, place.dtype)
                place.copy_(message)

        return SimpleNamespace(wait=wait)


def play_ranks(size, function):
    """`function(peers)` for each rank. A rank runs until it has to wait for another."""
    mail, turn = defaultdict(SimpleQueue), threading.Lock()

    def play(rank):
        # Autograd has one thread for each GPU, where a rank that waits would block the others.
        with turn, torch.autograd.set_multithreading_enabled(False):
            return function(_Mailbox(rank, size, mail, turn))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(play, range(size)))

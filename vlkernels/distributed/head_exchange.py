"""An all-to-all for recurrent layers: every rank trades its tokens of all heads for all tokens of some heads.

Unlike attention's, it has no ring beside it, so it takes any number of ranks. Their shares of the heads may differ.
"""

import numpy as np
import torch
from torch import Tensor

from vlkernels.distributed.communicator import Communicator, exchange_rows
from vlkernels.layout.spans import Ints, offsets_of
from vlkernels.ops.rows import RowMap, place_rows


class HeadExchange:
    """A bundle is some heads that stay together. With fewer bundles than ranks, the last ranks get none."""

    def __init__(self, comm: Communicator, bundles: int, owners: Ints, order: Ints, device: torch.device) -> None:
        """`owners` has the rank of each token, and `order` the tokens as `split` is to give them."""
        self._comm, self._bundles, self._tokens = comm, bundles, len(order)
        self.shares = bundles // comm.size + (np.arange(comm.size) < bundles % comm.size)
        self.mine = slice(*offsets_of(self.shares)[comm.rank : comm.rank + 2].tolist())
        counts, share = np.bincount(owners, minlength=comm.size), self.shares[comm.rank]
        self._sent, self._received = (self.shares * counts[comm.rank]).tolist(), (share * counts).tolist()

        # Each rank's message is [this rank's bundles, that rank's tokens].
        firsts, owner = offsets_of(counts), owners[order, None]
        place = np.argsort(np.argsort(owners, kind="stable"))[order, None] - firsts[owner]
        index = (share * firsts[owner] + np.arange(share) * counts[owner] + place).ravel()
        self._to_order = RowMap(index, len(index), device)
        self._to_messages = RowMap(np.argsort(index), len(index), device)

    def split(self, x: Tensor, backend: str) -> Tensor:
        """[bundles, this rank's tokens, width] -> [all tokens, this rank's bundles, width]."""
        received = exchange_rows(x.flatten(0, 1), self._sent, self._received, self._comm)
        ordered = place_rows(received, self._to_order, backend)
        return ordered.view(self._tokens, self.shares[self._comm.rank], x.shape[2])

    def join(self, x: Tensor, backend: str) -> Tensor:
        """[all tokens, this rank's bundles, width] -> [this rank's tokens, bundles, width]."""
        messages = place_rows(x.flatten(0, 1), self._to_messages, backend)
        received = exchange_rows(messages, self._received, self._sent, self._comm)
        return received.unflatten(0, (self._bundles, -1)).transpose(0, 1)

"""Seeing the rows of the next generation early, while the trainer gets the same batches in the same order."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

if TYPE_CHECKING:
    from accelerate.data_loader import DataLoaderShard
    from accelerate.state import GradientState

Rows = list[Mapping[str, Any]]  # of a dataset: this rank's part of a generation


class Lookahead(Iterator[Rows]):
    """One epoch's batches. Whatever is read early, an error too, is handed out in its turn.

    Args:
        epoch: the trainer's iterator, which may have skipped the batches before a checkpoint.
        loader: the DataLoader of whole epochs.
        state: Accelerate's, which knows the DataLoader that `epoch` is of.
    """

    def __init__(self, epoch: Iterator[Rows], loader: DataLoader[Any], state: GradientState) -> None:
        self.epoch, self._loader, self._state = epoch, loader, state
        self._early: deque[Rows] = deque()
        self._end: Exception | None = None  # what comes after those, if that is known
        self._source: DataLoaderShard | None = None
        self._has_last = False  # whether the epoch's last batch has been read

    def __next__(self) -> Rows:
        if not self._early and not self._read():
            raise self._end or StopIteration
        batch = self._early.popleft()
        self._tell_source()
        return batch

    def peek(self, distance: int) -> Rows:
        """Return the batch at this distance from the last one. Past the epoch's end, guess the next epoch's first."""
        while len(self._early) < distance and not self._has_last and self._read():
            pass
        self._tell_source()
        if len(self._early) >= distance:
            return self._early[distance - 1]
        return self._next_epoch()

    def _read(self) -> bool:
        if self._end is not None:
            return False
        try:
            self._early.append(next(self.epoch))
        except Exception as error:
            self._end = error
            return False
        if self._source is None:
            self._source = self._state.active_dataloader
        self._has_last = getattr(self._source, "end_of_dataloader", False)
        return True

    def _tell_source(self) -> None:
        """Accelerate trims the metrics of an epoch's last batch, so it must not think that one has come already."""
        if self._source is not None:
            self._source.end_of_dataloader = self._has_last and not self._early

    def _next_epoch(self) -> Rows:
        """Draw from a copy of the sampler. A stream cannot be asked without being read twice."""
        dataset = self._loader.dataset
        if isinstance(dataset, IterableDataset):
            return []
        with _random_states_kept():
            sampler = deepcopy(self._loader.batch_sampler, {id(dataset): dataset})
            return [dataset[index] for index in dict.fromkeys(next(iter(sampler or ()), ()))]


@contextmanager
def _random_states_kept() -> Iterator[None]:
    """Undo the draws of a sampler or a dataset's transform from the global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

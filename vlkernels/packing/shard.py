"""One rank's part of a pack under tensor and context parallelism. On a single device that is all of it."""

import numpy as np
import torch
from torch import Tensor

from vlkernels.distributed.communicator import gather_rows
from vlkernels.distributed.parallelism import Parallelism
from vlkernels.layout.partition import owners_of, partition
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.packing.pack import NO_ROW, Pack
from vlkernels.packing.tokens import FEATURE, ID, TEXT


class Shard:
    """A context-parallel rank attends for the pack's tokens at `rows`, which have a slice per tensor-parallel rank.

    `held` are the tokens whose hidden states this rank has between layers: its slice under sequence parallelism, and
    otherwise all of `rows`. The slices then only say which rank receives which features from the tower.
    """

    def __init__(self, pack: Pack, parallelism: Parallelism, device: torch.device, backend: str) -> None:
        assert pack.mask.tokens % parallelism.token_multiple == 0, "pad the pack to the parallelism's token_multiple"
        self.pack, self.parallelism, self.device, self.backend = pack, parallelism, device, backend
        self.partition = partition(pack.mask, parallelism.cp_size)
        self.owners = owners_of(self.partition)  # [tokens] the context-parallel rank of each
        self.rows = np.flatnonzero(self.owners == parallelism.cp_rank)
        self.slices = np.array_split(self.rows, parallelism.tp_size)
        self.held = self.slices[parallelism.tp_rank] if parallelism.sequence_parallel else self.rows

    def slice_owners(self) -> Ints:
        """Return for each token of the pack the rank in TP x CP whose slice it is in."""
        tp_size = self.parallelism.tp_size
        by_rank = np.argsort(self.owners, kind="stable")
        counts = np.bincount(self.owners, minlength=self.parallelism.cp_size)[:, None]
        sizes = (counts // tp_size + (np.arange(tp_size) < counts % tp_size)).ravel()
        owners = np.empty_like(self.owners)
        owners[by_rank] = np.repeat(np.arange(len(sizes)), sizes)
        return owners

    def text(self) -> tuple[Tensor, RowMap]:
        """Return the ids to embed, [1, length], and where this rank's part of their embeddings goes among `held`.

        Under sequence parallelism the embedding scatters equal blocks, so each slice's text is padded to one size.
        """
        is_text = self.pack.tokens[:, FEATURE] == TEXT
        texts = [rows[is_text[rows]] for rows in (self.slices if self.parallelism.sequence_parallel else [self.rows])]
        blocks = np.zeros((len(texts), max(1, *map(len, texts))), dtype=np.int64)
        for block, rows in zip(blocks, texts, strict=True):
            block[: len(rows)] = self.pack.tokens[rows, ID]
        places = np.where(is_text[self.held], np.cumsum(is_text[self.held]) - 1, NO_ROW)
        return to_device(blocks.reshape(1, -1), self.device), RowMap(places, blocks.shape[1], self.device)


class Selection:
    """The tokens that a caller asked about. Each distinct token and target is computed once, by the token's rank."""

    def __init__(self, shard: Shard, rows: Ints, targets: Ints | None = None) -> None:
        """`rows` has any shape, with NO_ROW at padding. `targets` has the id whose log-prob is wanted at each."""
        self._shard, self.shape, parallelism = shard, rows.shape, shard.parallelism
        asked = rows.ravel() != NO_ROW
        asked_rows = rows.ravel()[asked]
        asked_targets = np.zeros_like(asked_rows) if targets is None else targets.ravel()[asked]
        # Sorting by rank first puts the distinct questions in the order in which the ranks' answers are gathered.
        sizes = parallelism.cp_size, len(shard.owners), int(asked_targets.max(initial=0)) + 1
        questions = np.ravel_multi_index((shard.owners[asked_rows], asked_rows, asked_targets), sizes)
        distinct, answer_of = np.unique(questions, return_inverse=True)
        ranks, distinct_rows, distinct_targets = np.unravel_index(distinct, sizes)

        mine = ranks == parallelism.cp_rank
        self.count = int(mine.sum())
        self.targets = to_device(distinct_targets[mine], shard.device)
        self._counts = np.bincount(ranks, minlength=parallelism.cp_size).tolist()
        held = distinct_rows[mine]
        if parallelism.sequence_parallel:
            self._slice_counts = [int(np.isin(held, part).sum()) for part in shard.slices]
            held = held[np.isin(held, shard.held)]
        self._held = RowMap(np.searchsorted(shard.held, held), len(shard.held), shard.device)
        answers = np.full(rows.size, NO_ROW)
        answers[asked] = answer_of
        self._answers = RowMap(answers, len(distinct), shard.device)

    def take(self, per_token: Tensor) -> Tensor:
        """Take [held, width] to [count, width], the same on every tensor-parallel rank."""
        taken, parallelism = place_rows(per_token, self._held, self._shard.backend), self._shard.parallelism
        if parallelism.tp and parallelism.sequence_parallel:
            return gather_rows(taken, self._slice_counts, parallelism.tp)
        return taken

    def spread(self, answers: Tensor) -> Tensor:
        """Take [count, width] to [*shape, width] on every rank, with zeros at padding."""
        answers = self._shard.parallelism.gather(answers, self._counts)
        return place_rows(answers, self._answers, self._shard.backend).unflatten(0, self.shape)

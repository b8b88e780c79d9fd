"""One rank's share of a pack. On a single device that is all of it."""

import numpy as np
import torch
from torch import Tensor

from vlkernels.distributed.communicator import Communicator, exchange_rows, gather_rows
from vlkernels.host_data import to_device
from vlkernels.layout.partition import Partition, owners_of, partition
from vlkernels.layout.spans import Ints
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.packing.chunks import pairs_of
from vlkernels.packing.pack import NO_ROW, Pack
from vlkernels.packing.placement import home_ranks, place_pairs, route_features
from vlkernels.packing.tokens import FEATURE, ID, POSITION, TEXT


class Shard:
    """The rank's tokens, the frame pairs that it encodes, and the maps that bring the two together."""

    def __init__(
        self,
        pack: Pack,
        comm: Communicator | None,
        tower_width: int,
        device: torch.device,
        backend: str,
        dealt: Partition | None = None,
    ) -> None:
        self.pack, self.comm, self.device, self.backend = pack, comm, device, backend
        self.rank, self.world_size = (comm.rank, comm.size) if comm else (0, 1)
        self.partition = dealt or partition(pack.mask, self.world_size)
        self.owners = owners_of(self.partition)
        self.rows = np.flatnonzero(self.owners == self.rank)

        tokens = pack.tokens[self.rows]
        is_text = tokens[:, FEATURE] == TEXT
        self.positions = to_device(tokens[:, POSITION].T, device)  # [3, tokens]
        self.text_ids = to_device(tokens[is_text, ID], device)
        self._text_rows = RowMap(np.where(is_text, np.cumsum(is_text) - 1, NO_ROW), int(is_text.sum()), device)

        pairs, features = pairs_of(pack.clips.clips), pack.tokens[:, FEATURE]
        patches = np.array([pair.patches for pair in pairs], dtype=np.int64)
        pair_features = patches // pack.clips.geometry.merge**2
        if comm is None:
            self.pairs = pairs
            self._feature_rows = RowMap(features, int(pair_features.sum()), device)
            return
        encoders = place_pairs(patches, tower_width, home_ranks(pair_features, features, self.owners), comm.size)
        self.pairs = [pair for pair, encoder in zip(pairs, encoders, strict=True) if encoder == self.rank]
        self._route = route_features(np.repeat(encoders, pair_features), features, self.owners, self.rank, comm.size)
        self._outgoing_rows = RowMap(self._route.send, int(pair_features[encoders == self.rank].sum()), device)
        self._feature_rows = RowMap(self._route.place, sum(self._route.receive_counts), device)

    def deliver(self, encoded: Tensor) -> Tensor:
        """From the features that this rank encoded to the features that its tokens use."""
        if self.comm is None:
            return encoded
        if torch.is_grad_enabled() and any(clip.pixels.requires_grad for clip in self.pack.clips.clips):
            encoded.requires_grad_()  # a rank that encoded none of those pixels must still send gradients back
        outgoing = place_rows(encoded, self._outgoing_rows, self.backend)
        return exchange_rows(outgoing, self._route.send_counts, self._route.receive_counts, self.comm)

    def embed(self, text: Tensor, features: Tensor) -> Tensor:
        """[tokens, width] from the embeddings of `text_ids` and delivered features."""
        return place_rows(features, self._feature_rows, self.backend, text, self._text_rows)

    def add_features(self, hidden: Tensor | None, features: Tensor) -> Tensor:
        """[tokens, width]. Without `hidden`, text tokens get zeros."""
        return place_rows(features, self._feature_rows, self.backend, hidden)

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        return values if self.comm is None else gather_rows(values[None], [1] * self.world_size, self.comm).sum(0)


class Selection:
    """The pack rows that a caller asked about. Each distinct question is answered once, by the rank with the row."""

    def __init__(self, shard: Shard, rows: Ints, targets: Ints | None = None) -> None:
        """`rows` has any shape and NO_ROW at padding. `targets` is the token to score at each."""
        self._shard, self.shape = shard, rows.shape
        asked = rows.ravel() != NO_ROW
        asked_rows = rows.ravel()[asked]
        asked_targets = np.zeros_like(asked_rows) if targets is None else targets.ravel()[asked]
        # Sorting by rank first puts the distinct questions in the order in which the ranks' answers are gathered.
        sizes = shard.world_size, len(shard.owners), int(asked_targets.max(initial=0)) + 1
        questions = np.ravel_multi_index((shard.owners[asked_rows], asked_rows, asked_targets), sizes)
        distinct, answer_of = np.unique(questions, return_inverse=True)
        ranks, distinct_rows, distinct_targets = np.unravel_index(distinct, sizes)

        mine = ranks == shard.rank
        self.count = int(mine.sum())
        self.targets = to_device(distinct_targets[mine], shard.device)
        self._counts = np.bincount(ranks, minlength=shard.world_size).tolist()
        self._mine = RowMap(np.searchsorted(shard.rows, distinct_rows[mine]), len(shard.rows), shard.device)
        answers = np.full(rows.size, NO_ROW)
        answers[asked] = answer_of
        self._answers = RowMap(answers, len(distinct), shard.device)

    def take(self, per_token: Tensor) -> Tensor:
        """[the rank's tokens, width] -> [count, width]"""
        return place_rows(per_token, self._mine, self._shard.backend)

    def spread(self, answers: Tensor) -> Tensor:
        """[count, width] -> [*shape, width] on every rank, with zeros at padding."""
        if self._shard.comm is not None:
            answers = gather_rows(answers, self._counts, self._shard.comm)
        return place_rows(answers, self._answers, self._shard.backend).unflatten(0, self.shape)

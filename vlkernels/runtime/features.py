"""The frame pairs that one rank encodes, and the way from their features to the tokens that use them."""

import numpy as np
import torch
from torch import Tensor

from vlkernels.distributed.communicator import Communicator, exchange_rows, gather_for_one_loss
from vlkernels.layout.spans import Ints, offsets_of
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.packing.chunks import pairs_of
from vlkernels.packing.clips import ClipSet
from vlkernels.packing.placement import home_ranks, place_pairs, route_features
from vlkernels.packing.tokens import TEXT


class FeatureExchange:
    """Each distinct pair is encoded by one rank of `comm`, and a feature goes only to the ranks that use it.

    `features` is each row's feature or TEXT, and `owners` the rank that it goes to. `replicas` are consecutive ranks
    of `comm` that all need one another's rows too, as tensor-parallel ranks do without sequence parallelism. `held`
    picks those of this rank's rows that `add_features` fills.
    """

    def __init__(
        self,
        clips: ClipSet,
        features: Ints,
        owners: Ints,
        comm: Communicator | None,
        tower_width: int,
        device: torch.device,
        backend: str,
        replicas: Communicator | None = None,
        held: Ints | slice = slice(None),
    ) -> None:
        self._comm, self._replicas, self._backend = comm, replicas, backend
        self._pixels = [clip.pixels for clip in clips.clips]
        pairs = pairs_of(clips.clips)
        patches = np.array([pair.patches for pair in pairs], dtype=np.int64)
        pair_features = patches // clips.merge**2
        if comm is None:
            self.pairs, self._rows = pairs, RowMap(features[held], int(pair_features.sum()), device)
            return
        encoders = place_pairs(patches, tower_width, comm.size, home_ranks(pair_features, features, owners))
        self.pairs = [pair for pair, encoder in zip(pairs, encoders, strict=True) if encoder == comm.rank]
        place, count = (replicas.rank, replicas.size) if replicas else (0, 1)
        ranks, encoder_of_feature = np.arange(count) + comm.rank - place, np.repeat(encoders, pair_features)
        routes = [route_features(encoder_of_feature, features, owners, rank, comm.size) for rank in ranks.tolist()]
        self._route, self._received = routes[place], [sum(route.receive_counts) for route in routes]
        self._outgoing = RowMap(self._route.send, int(pair_features[encoders == comm.rank].sum()), device)
        starts = offsets_of(np.array(self._received))
        rows = [np.where(route.place == TEXT, TEXT, route.place + starts[i]) for i, route in enumerate(routes)]
        self._rows = RowMap(np.concatenate(rows)[held], int(starts[-1]), device)

    def deliver(self, encoded: Tensor) -> Tensor:
        """From the features that this rank encoded to the features that its tokens use."""
        if self._comm is None:
            return encoded
        if torch.is_grad_enabled() and any(pixels.requires_grad for pixels in self._pixels):
            encoded.requires_grad_()  # a rank that encoded none of those pixels must still send gradients back
        outgoing = place_rows(encoded, self._outgoing, self._backend)
        received = exchange_rows(outgoing, self._route.send_counts, self._route.receive_counts, self._comm)
        return gather_for_one_loss(received, self._received, self._replicas) if self._replicas else received

    def add_features(self, hidden: Tensor | None, features: Tensor, hidden_rows: RowMap | None = None) -> Tensor:
        """[tokens, width]: delivered features at their tokens, plus `hidden`, gathered by `hidden_rows` if given."""
        return place_rows(features, self._rows, self._backend, hidden, hidden_rows)

"""The frame pairs that one rank encodes, and the way from their features to the tokens that use them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from vlkernels.distributed.communicator import Communicator, exchange_rows, gather_for_one_loss
from vlkernels.layout.spans import Ints, offsets_of
from vlkernels.layout.transfers import upload
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.packing.chunks import pairs_of
from vlkernels.packing.clips import Clip, ClipSet
from vlkernels.packing.encoded import Features, Origin
from vlkernels.packing.placement import home_ranks, place_pairs, route_features
from vlkernels.packing.tokens import TEXT


class FeatureExchange:
    """Each distinct pair is encoded by one rank of `comm`, and a feature goes only to the ranks that use it.

    `pairs` are the frame pairs that this rank is to encode.

    Args:
        features: [tokens] each token's feature, or TEXT.
        owners: [tokens] the rank that each goes to.
        replicas: consecutive ranks of `comm` that all need one another's tokens too, as tensor-parallel ranks do
            without sequence parallelism.
        held: those of this rank's tokens that `add_features` fills.
        known: the clips that are encoded already. Their pairs stay with the ranks that hold their features.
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
        known: Mapping[Clip, Features] | None = None,
    ) -> None:
        self._comm, self._replicas, self._backend = comm, replicas, backend
        self._pixels = [clip.pixels for clip in clips.clips]
        pairs = pairs_of(clips.clips)
        patches = np.array([pair.patches for pair in pairs], dtype=np.int64)
        pair_features = patches // clips.merge**2
        self._known, self._device, rank = known or {}, device, comm.rank if comm else 0
        fresh = np.array([pair.clip not in self._known for pair in pairs], dtype=bool)
        encoders = np.zeros(len(pairs), dtype=np.int64)
        if comm:
            homes = home_ranks(pair_features, features, owners)
            encoders[fresh] = place_pairs(patches[fresh], tower_width, comm.size, homes[fresh])
        starts = offsets_of(np.array([clip.grid[0] for clip in clips.clips], dtype=np.int64))
        self._encoders = dict(zip(clips.clips, np.split(encoders, starts[1:]), strict=False))  # views
        for clip, found in self._known.items():
            self._encoders[clip][:] = found.encoders
        self._fresh_counts = {  # of the features that this rank encodes
            clip: int((theirs == rank).sum()) * clip.pair_patches // clips.merge**2
            for clip, theirs in self._encoders.items()
            if clip not in self._known
        }
        self.pairs = [pairs[index] for index in np.flatnonzero(fresh & (encoders == rank))]
        if comm is None:
            self._rows = RowMap(features[held], int(pair_features.sum()), device)
            return

        # Each replica receives its own tokens' features, and then they gather one another's.
        place, count = (replicas.rank, replicas.size) if replicas else (0, 1)
        ranks, encoder_of_feature = np.arange(count) + comm.rank - place, np.repeat(encoders, pair_features)
        routes = [route_features(encoder_of_feature, features, owners, rank, comm.size) for rank in ranks.tolist()]
        self._route, self._received = routes[place], [sum(route.receive_counts) for route in routes]
        self._outgoing = RowMap(self._route.send, int(pair_features[encoders == comm.rank].sum()), device)
        starts = offsets_of(np.array(self._received))
        rows = [np.where(route.place == TEXT, TEXT, route.place + starts[i]) for i, route in enumerate(routes)]
        self._rows = RowMap(np.concatenate(rows)[held], int(starts[-1]), device)

    def by_clip(self, levels: Sequence[Tensor], origin: Origin) -> dict[Clip, Features]:
        """Split the tower's outputs for `pairs` into views for each clip."""
        parts = zip(
            *(level.split([*self._fresh_counts.values()]) for level in levels if self._fresh_counts), strict=True
        )
        return {
            clip: Features(clip.grid, clip.fingerprint, origin, self._encoders[clip], mine)
            for clip, mine in zip(self._fresh_counts, parts, strict=True)
        }

    def with_known(self, encoded: Tensor | None, level: int) -> Tensor:
        """Join the known features to the tower's output for `pairs`, which is None if it did not run, for `deliver`."""
        if encoded is not None and not self._known:
            return encoded
        fresh = iter(
            encoded.split([*self._fresh_counts.values()]) if encoded is not None and self._fresh_counts else ()
        )
        parts = [
            upload(self._known[clip].levels[level], self._device) if clip in self._known else next(fresh)
            for clip in self._encoders
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def deliver(self, encoded: Tensor) -> Tensor:
        """Exchange the features that this rank encoded for those that its tokens use."""
        if self._comm is None:
            return encoded
        if torch.is_grad_enabled() and any(pixels.requires_grad for pixels in self._pixels):
            encoded.requires_grad_()  # a rank that encoded none of those pixels must still send gradients back
        outgoing = place_rows(encoded, self._outgoing, self._backend)
        received = exchange_rows(outgoing, self._route.send_counts, self._route.receive_counts, self._comm)
        return gather_for_one_loss(received, self._received, self._replicas) if self._replicas else received

    def add_features(self, hidden: Tensor | None, features: Tensor, hidden_rows: RowMap | None = None) -> Tensor:
        """Put delivered features at their tokens, [tokens, width], and add `hidden`, gathered by any `hidden_rows`."""
        return place_rows(features, self._rows, self._backend, hidden, hidden_rows)

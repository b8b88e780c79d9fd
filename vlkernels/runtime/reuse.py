"""Features that outlive their job: those of an encoded prompt, and those that a trainer keeps."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from vlkernels.distributed.communicator import Communicator
from vlkernels.layout.transfers import has_values
from vlkernels.packing.clips import Clip
from vlkernels.packing.encoded import Features, Origin
from vlkernels.runtime.tower_code import watching_hooks, why_unrepeatable
from vlkernels.runtime.tower_state import check_origin, check_precision, is_frozen, origin_of, precision_of

_store: ContextVar["FeatureStore | None"] = ContextVar("vlkernels_feature_store", default=None)


@dataclass
class _Entry:
    features: Features
    bytes: int
    last_used: int  # the number of a generation


class FeatureStore:
    """Features in CPU memory, by the clip's pixels and the tower's values, in up to `most_bytes` on each rank.

    A new clip takes the place of those that have gone unused for most generations, but never of one that this
    generation has used. A generation is read in cycles, so that would drop each clip just before its next use.
    """

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.bytes = most_bytes, 0
        self._entries: dict[Hashable, _Entry] = {}
        self._generation = 0

    def clear(self) -> None:
        self._entries, self.bytes = {}, 0

    def next_generation(self) -> None:
        """Keep the clips so far only until their room is needed."""
        self._generation += 1

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let the jobs that are planned inside use and fill the store."""
        token = _store.set(self)
        try:
            yield
        finally:
            _store.reset(token)

    def get(self, clip: Clip, origin: Origin) -> Features | None:
        if (entry := self._entries.get(_key(clip, origin))) is None:
            return None
        entry.last_used = self._generation
        return entry.features

    def put(self, clip: Clip, features: Features, merge: int) -> None:
        """Keep a clip if it fits. Each rank counts the largest rank's part, so that all keep the same clips."""
        rows = int(np.bincount(features.encoders).max()) * clip.pair_patches // merge**2
        size = rows * sum(level.shape[1] * level.element_size() for level in features.levels)
        if self.get(clip, features.origin) is None and self._make_room(size):
            self._entries[_key(clip, features.origin)] = _Entry(features.to("cpu", copy=True), size, self._generation)
            self.bytes += size

    def _make_room(self, size: int) -> bool:
        idle = [key for key, entry in self._entries.items() if entry.last_used < self._generation]
        if self.bytes - sum(self._entries[key].bytes for key in idle) + size > self.most_bytes:
            return False
        idle.sort(key=lambda key: self._entries[key].last_used)  # ties keep the order of `put`, on all ranks alike
        while self.bytes + size > self.most_bytes:
            self.bytes -= self._entries.pop(idle.pop(0)).bytes
        return True


def _key(clip: Clip, origin: Origin) -> Hashable:
    return origin.state, origin.ranks, origin.precision, clip.grid, clip.pixels.dtype, clip.fingerprint


class Reuse:
    """For one job: which of its clips have features already, and where the others' are to be kept."""

    def __init__(self, clips: Sequence[Clip], tower: nn.Module, comm: Communicator | None) -> None:
        self._tower, self._comm = tower, comm
        self.known = {clip: clip.features for clip in clips if clip.features}
        self.storable = {c for c in clips if not (c.features or c.pixels.requires_grad) and has_values(c.pixels)}
        self.store = _store.get() if self.storable and _store.get() and is_frozen(tower) else None
        self._origin: Origin | None = None
        for features in self.known.values():
            check_origin(features.origin, self.origin, tower)
        if self.store and not why_unrepeatable(tower):
            self.known |= {clip: found for clip in self.storable if (found := self.store.get(clip, self.origin))}

    @contextmanager
    def running(self, is_kept: bool = False) -> Iterator[None]:
        """Enclose the job's use of the tower and of `known`. `is_kept` if the caller will keep the new features."""
        if self._origin:
            self._origin = replace(self._origin, precision=precision_of(self._tower))
            for features in self.known.values():
                check_precision(features.origin, self._origin.precision)
        with watching_hooks(self._tower) if is_kept or self.store else nullcontext():
            yield

    def keep(self, features: Mapping[Clip, Features], merge: int) -> None:
        """Put new features in the store, if the tower would give them again."""
        if self.store and features and not why_unrepeatable(self._tower):
            for clip in (clip for clip in features if clip in self.storable):
                self.store.put(clip, features[clip], merge)

    @property
    def origin(self) -> Origin:
        self._origin = self._origin or origin_of(self._tower, self._comm)
        return self._origin

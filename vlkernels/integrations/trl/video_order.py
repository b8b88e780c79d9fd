"""`prompts_per_video`: an order of the training set in which a video's questions come together."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import xxhash
from torch.utils.data import Sampler

from vlkernels.data.rows import Example
from vlkernels.training.dispatching import Rows, rows_by_key

_SUGGESTED = 4  # prompts for each video, in the advice
_WORTH_SAYING = 1.25  # times fewer passes


def video_key(example: Example) -> int | None:
    """Return a number that is equal for rows that show the same videos in the same way, or None for a row of none."""
    videos = [sorted(part.items()) for part in example.media if part["type"] == "video"]
    return xxhash.xxh3_64_intdigest(repr(videos).encode()) if videos else None


def advice(keys: Sequence[Hashable | None]) -> str | None:
    """Say what drawing a video's questions together would save on a dataset, if that is much."""
    counts = Counter(key for key in keys if key is not None).values()
    rows, passes = sum(counts), sum(-(-count // _SUGGESTED) for count in counts)
    if not rows or rows < _WORTH_SAYING * passes:
        return None
    return (
        f"vlkernels: {rows:,} rows share {len(counts):,} videos. With prompts_per_video={_SUGGESTED}, an epoch would "
        f"run a video about {passes:,} times, in place of up to {rows:,}"
    )


class VideoSampler(Sampler[int]):
    """Stands in for TRL's `RepeatSampler`. An epoch's order depends on the seed and its number alone, so it resumes.

    As in TRL, the rows that do not fill an epoch's last generation are left out of that epoch.

    Args:
        keys: each row's `video_key`.
        per_video: the size of a bundle of rows, which all go to one context-parallel group in one generation.
        generation: the rows of one generation, a multiple of that.
        copies: of each row in a generation, one for each of its completions.
        repeats: of each generation, one for each of its micro-batches.
        seed: None keeps the dataset's order as far as it can.
    """

    def __init__(
        self,
        keys: Sequence[Hashable | None],
        per_video: int,
        generation: int,
        copies: int,
        repeats: int,
        seed: int | None,
    ) -> None:
        self._videos = rows_by_key([("row", row) if key is None else key for row, key in enumerate(keys)])
        self._per_video, self._generation, self._copies, self._repeats = per_video, generation, copies, repeats
        self._rows, self._seed, self.epoch = len(keys) // generation * generation, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self._rows * self._copies * self._repeats

    def __iter__(self) -> Iterator[int]:
        order = np.array(self._order()[: self._rows], dtype=np.int64)
        self.epoch += 1  # so that a copy can look ahead into the next
        for generation in order.reshape(-1, self._generation):
            yield from np.tile(generation.repeat(self._copies), self._repeats).tolist()

    def _order(self) -> Rows:
        random, size = np.random.default_rng([self._seed or 0, self.epoch]), self._per_video

        def mixed(count: int) -> Sequence[int]:
            return range(count) if self._seed is None else random.permutation(count).tolist()

        runs = []
        for video in mixed(len(self._videos)):
            rows = [self._videos[video][place] for place in mixed(len(self._videos[video]))]
            runs += [rows[start : start + size] for start in range(0, len(rows), size)]
        bundles = _bundled(runs, size)
        last = [] if not bundles or len(bundles[-1]) == size else bundles.pop()
        if self._seed is None:
            bundles.sort()
        return [row for place in mixed(len(bundles)) for row in bundles[place]] + last


def _bundled(runs: Sequence[Rows], size: int) -> list[Rows]:
    """Join runs into bundles of `size` rows, of which only the last may be short. A run is split only if none fits."""
    by_length: list[list[Rows]] = [[] for _ in range(size + 1)]
    for run in reversed(runs):
        by_length[len(run)].append(run)
    bundles: list[Rows] = []
    while lengths := [length for length, found in enumerate(by_length) if found]:
        if not bundles or len(bundles[-1]) == size:
            bundles.append([])
        room = size - len(bundles[-1])
        run = by_length[max((length for length in lengths if length <= room), default=lengths[0])].pop()
        bundles[-1] += run[:room]
        if rest := run[room:]:
            by_length[len(rest)].append(rest)
    return bundles

"""Which placeholder ids take a clip's features, which the policy sampled, and why ids and pixels do not match."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlkernels.layout.spans import Ints, enumerate_runs
from vlkernels.packing.architecture import PairSeconds, Vocabulary
from vlkernels.packing.clips import Clip

SMALLEST_FRAME = 4  # placeholders of the smallest image that the processors make
_TYPES = {"image": 1, "video": 2}  # in mm_token_type_ids


@dataclass(frozen=True)
class Sequences:
    """Sequences laid end to end, without padding."""

    name: str  # for errors: "the batch", "prompt 3"
    ids: Ints
    starts: NDArray[np.bool_]  # True on the first token of each sequence
    types: Ints | None  # the processor's mm_token_type_ids: 1 on image placeholders, 2 on video ones
    images: Sequence[Clip]
    videos: Sequence[Clip]
    seconds: Sequence[PairSeconds] = ()  # of each video, if the model has a time axis

    def media(self, kind: str) -> Sequence[Clip]:
        return self.images if kind == "image" else self.videos


class _Runs:
    """The unbroken runs among some places of the sequences."""

    def __init__(self, where: Ints, ids: Ints, starts: NDArray[np.bool_], vocabulary: Vocabulary) -> None:
        heads = np.flatnonzero((np.diff(where, prepend=-2) > 1) | starts[where])
        self.first, self.lengths = where[heads], np.diff(heads, append=len(where))
        stop = self.first + self.lengths
        at_start, at_end = starts[self.first], np.append(starts, True)[stop]
        self.opened = ~at_start & (ids[self.first - 1] == vocabulary.vision_start)
        self.whole = self.opened & ~at_end & (ids[stop % max(len(ids), 1)] == vocabulary.vision_end)
        self.at_edge = at_start | at_end

    def places(self, chosen: NDArray[np.bool_]) -> Ints:
        run, within = enumerate_runs(self.lengths[chosen])
        return self.first[chosen][run] + within


def find_placeholders(sequences: Sequences, kind: str, vocabulary: Vocabulary, merge: int) -> Ints:
    """Return the indexes that take features of one kind, in runs of the clips' sizes. Sampled ids are left as text."""
    token, media = vocabulary.placeholder(kind), sequences.media(kind)
    marked = sequences.ids == token
    if sequences.types is not None:
        if (strays := (sequences.types == _TYPES[kind]) & ~marked).any():
            raise ValueError(
                f"mm_token_type_ids marks {strays.sum()} tokens of {sequences.name} as {kind} placeholders, but their "
                f"ids are not {token}; pad and truncate it together with input_ids"
            )
        marked &= sequences.types == _TYPES[kind]
    runs = _Runs(np.flatnonzero(marked), sequences.ids, sequences.starts, vocabulary)
    sizes = _run_sizes(media, vocabulary, merge)
    unit = kind if kind == "image" or vocabulary.has_whole_videos else "frame pair"
    if (where := _matching(runs, sizes)) is not None:
        return where

    found = f"{sequences.name} has {marked.sum()} {kind} placeholders"
    if not media:
        raise ValueError(f"{found}, but no {kind} pixels; pass the processor's whole output")
    grids = ", ".join(str(clip.grid) for clip in media[:6]) + (", ..." if len(media) > 6 else "")
    if marked.sum() == sizes.sum():
        raise ValueError(
            f"{found}, but they do not come in one run per {unit} of the grids {grids}; "
            "pass the grids in the order of the rows, from the processor call that made the ids"
        )
    gives = f"its grid {grids} gives" if len(media) == 1 else f"its grids {grids} give"
    raise ValueError(f"{found}, but {gives} {sizes.sum()}; {_cause(sequences, kind, unit, token, runs, sizes)}")


def masked_shares(
    padded: Sequences, real: NDArray[np.bool_], kind: str, vocabulary: Vocabulary, merge: int
) -> NDArray[np.float64]:
    """Return the share of each clip that lies under a zero mask. Types mean nothing in the padding of `padded`."""
    media, marked = padded.media(kind), padded.ids == vocabulary.placeholder(kind)
    if padded.types is not None:
        marked &= (padded.types == _TYPES[kind]) | ~real
    if media and (marked & ~real).any():
        runs = _Runs(np.flatnonzero(marked), padded.ids, padded.starts, vocabulary)
        if (where := _matching(runs, _run_sizes(media, vocabulary, merge))) is not None:
            counts = np.array([clip.grid[0] * clip.pair_patches // merge**2 for clip in media])
            return np.bincount(enumerate_runs(counts)[0], weights=~real[where]) / counts
    return np.zeros(len(media))


def refuse_vision_spans(
    ids: Ints, suspect: NDArray[np.bool_] | bool, vocabulary: Vocabulary, name: str, shortest: int = SMALLEST_FRAME
) -> None:
    """Raise if the `suspect` tokens, which have no features, hold a whole span of `shortest` placeholders or more.

    Such a span is an image whose pixels were left behind, such as a screenshot from the environment.
    """
    where = np.flatnonzero(((ids == vocabulary.image) | (ids == vocabulary.video)) & suspect)
    if not len(where):
        return
    runs = _Runs(where, ids, np.arange(len(ids)) == 0, vocabulary)
    if len(spans := np.flatnonzero(runs.whole & (runs.lengths >= shortest))):
        raise ValueError(
            f"{name} has a whole vision span (a vision start, {runs.lengths[spans[0]]} placeholders and a vision end) "
            f"at token {runs.first[spans[0]] - 1} without pixels, which would be trained on as text. Pass the pixels "
            "of every turn, as vlkernels.trajectory_logprobs takes them; there, a span that the loss mask scores is "
            "text that the policy sampled"
        )


def _run_sizes(media: Sequence[Clip], vocabulary: Vocabulary, merge: int) -> Ints:
    """Return the number of features in each run of placeholders: those of a frame pair, or of a whole clip."""
    sizes = np.array([clip.pair_patches // merge**2 for clip in media], dtype=np.int64)
    pairs = np.array([clip.grid[0] for clip in media], dtype=np.int64)
    return sizes * pairs if vocabulary.has_whole_videos else np.repeat(sizes, pairs)


def _matching(runs: _Runs, sizes: Ints) -> Ints | None:
    """Choose the runs that have these sizes. Types that are absent, or read off the ids, mark sampled ids too."""
    like_a_frame = runs.whole & ((runs.lengths >= SMALLEST_FRAME) | np.isin(runs.lengths, sizes))
    for chosen in (np.ones_like(runs.whole), like_a_frame, runs.opened):
        if np.array_equal(runs.lengths[chosen], sizes):
            return runs.places(chosen)
    return None


def _cause(sequences: Sequences, kind: str, unit: str, token: int, runs: _Runs, sizes: Ints) -> str:
    """Guess why there are more or fewer placeholders than the clips have features, and say what to do."""
    marked = runs.lengths.sum()
    if marked > sizes.sum():
        return (
            "pass the ids and the pixels of one processor call, with every row's pixels, and expand the ids once. "
            "If the policy sampled the extra ones, give them 0 in mm_token_type_ids"
        )
    if (present := np.count_nonzero(sequences.ids == token)) >= sizes.sum():
        return f"mm_token_type_ids is not {_TYPES[kind]} on {present - marked} more of them; pass the processor's own"
    if not marked:
        return f"the text has no place for the {kind}, or lost it; put it in the messages, and pass them whole"
    if (runs.at_edge & ~runs.whole).any():
        return "it was truncated, so raise max_length or sample fewer frames"
    if (runs.lengths == 1).all() and (sizes > 1).any():
        return "they were not expanded; make the ids with the processor, not with its tokenizer alone"
    if unit == "video" and not np.isin(runs.lengths, sizes).all():
        return "they were made for other frames or another frame size; pass the ids and pixels of one processor call"
    if not np.isin(runs.lengths, sizes).all():
        return (
            f"the ids have {np.setdiff1d(runs.lengths, sizes)[0]} for a frame, so they were made for another frame "
            "size; pass the ids and the pixels of one processor call"
        )
    units = f"{unit}s"
    return (
        f"the ids have room for {len(runs.lengths)} of its {len(sizes)} {units}; the pixels are for more {units} or "
        "rows than the ids, or the ids were truncated between two"
    )

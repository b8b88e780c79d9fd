"""From token ids and grids to each token's feature and M-RoPE position, in whole-array steps on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlkernels.layout.spans import Ints, enumerate_runs
from vlkernels.qwen3_vl.clips import Clip, ClipSet

# A token is a row of five integers. Two sequences can share a token when all five are equal.
ID, FEATURE, POSITION = 0, 1, slice(2, 5)
TEXT = -1  # the feature of a token that has none


@dataclass(frozen=True)
class Vocabulary:
    size: int
    image: int
    video: int
    vision_start: int

    def check(self, ids: Ints, name: str) -> None:
        if len(outside := ids[(ids < 0) | (ids >= self.size)]):
            raise ValueError(
                f"{name} holds the token id {outside[0]}, outside the vocabulary of {self.size}; "
                "use this model's tokenizer, and drop padding values such as -100"
            )


@dataclass(frozen=True)
class Sequences:
    """Sequences laid end to end, without padding."""

    name: str  # for errors: "the batch", "prompt 3"
    ids: Ints
    starts: NDArray[np.bool_]  # True on the first token of each sequence
    types: Ints | None  # the processor's mm_token_type_ids: 1 on image placeholders, 2 on video ones
    images: Sequence[Clip]
    videos: Sequence[Clip]


def text_tokens(ids: Ints, first_position: int) -> Ints:
    positions = first_position + np.arange(len(ids))
    return np.stack([ids, np.full_like(ids, TEXT), positions, positions, positions], axis=1)


def describe_tokens(sequences: Sequences, vocabulary: Vocabulary, clips: ClipSet) -> Ints:
    """[tokens, 5]. Adds the sequences' clips to `clips`.

    A frame pair that starts at position p has positions (p, p + row, p + column), and text resumes at
    p + max(rows, columns).
    """
    vocabulary.check(sequences.ids, sequences.name)
    tokens = text_tokens(sequences.ids, 0)
    advance = np.ones(len(tokens), dtype=np.int64)
    offset = np.zeros((len(tokens), 3), dtype=np.int64)
    for kind, media in (("image", sequences.images), ("video", sequences.videos)):
        merge = clips.geometry.merge
        grids = np.array([clip.grid for clip in media], dtype=np.int64).reshape(-1, 3) // [1, merge, merge]
        where = _placeholders(sequences, kind, vocabulary, int(grids.prod(axis=1).sum()))
        clip, within_clip = enumerate_runs(grids.prod(axis=1))
        _, rows, columns = grids[clip].T
        within_pair = within_clip % (rows * columns)
        _check_runs(sequences, kind, media, where, pair_starts=within_pair == 0)

        tokens[where, FEATURE] = np.array([clips.add(item) for item in media], dtype=np.int64)[clip] + within_clip
        offset[where, 1], offset[where, 2] = np.divmod(within_pair, columns)
        advance[where] = np.where(within_pair == rows * columns - 1, np.maximum(rows, columns), 0)

    position = np.cumsum(advance) - advance
    sequence_start = np.maximum.accumulate(np.where(sequences.starts, position, 0))
    tokens[:, POSITION] = (position - sequence_start)[:, None] + offset
    return tokens


def _placeholders(sequences: Sequences, kind: str, vocabulary: Vocabulary, expected: int) -> Ints:
    """Where the features of one kind go. Placeholder ids that the policy sampled are left as text."""
    token, type_number = (vocabulary.image, 1) if kind == "image" else (vocabulary.video, 2)
    marked = sequences.ids == token
    if sequences.types is not None:
        if (strays := (sequences.types == type_number) & ~marked).any():
            raise ValueError(
                f"mm_token_type_ids marks {strays.sum()} tokens of {sequences.name} as {kind} placeholders, but their "
                f"ids are not {token}; pad and truncate it together with input_ids"
            )
        marked &= sequences.types == type_number
    where = np.flatnonzero(marked)
    if len(where) > expected:  # the types were not given, or were read off the ids: real runs follow a vision start
        run_start = np.maximum.accumulate(np.where(np.diff(where, prepend=-2) > 1, where, 0))
        framed = where[(run_start > 0) & (sequences.ids[run_start - 1] == vocabulary.vision_start)]
        return framed if len(framed) == expected else where
    return where


def _check_runs(
    sequences: Sequences, kind: str, media: Sequence[Clip], where: Ints, pair_starts: NDArray[np.bool_]
) -> None:
    """Each frame pair must be one unbroken run of placeholders within one sequence."""
    grids = ", ".join(str(clip.grid) for clip in media[:6]) + (", ..." if len(media) > 6 else "")
    found = f"{sequences.name} has {len(where)} {kind} placeholders"
    if len(where) and not media:
        raise ValueError(f"{found}, but no {kind} pixels; pass the processor's whole output")
    if len(where) != len(pair_starts):
        gives = f"its grid {grids} gives" if len(media) == 1 else f"its grids {grids} give"
        cure = (
            "it was probably truncated, so raise max_length or sample fewer frames"
            if len(where) < len(pair_starts)
            else "pass the ids and the pixels of one processor call, with every row's pixels, and expand the ids once"
        )
        raise ValueError(f"{found}, but {gives} {len(pair_starts)}; {cure}")
    run_starts = (np.diff(where, prepend=-2) > 1) | sequences.starts[where]
    if (broken := run_starts != pair_starts).any():
        sequence = sequences.starts[: where[broken.argmax()] + 1].sum() - 1
        raise ValueError(
            f"{found}, but in sequence {sequence} they do not come in one run per frame pair of the grids {grids}; "
            "pass the grids in the order of the rows, from the processor call that made the ids"
        )

"""From token ids and grids to each token's feature and position, in whole-array steps."""

import numpy as np

from vlkernels.layout.spans import Ints, enumerate_runs
from vlkernels.packing.architecture import Vocabulary
from vlkernels.packing.clips import ClipSet
from vlkernels.packing.placeholders import Sequences, find_placeholders

# A token is a row of five integers. Two sequences can share a token when all five are equal.
ID, FEATURE, POSITION = 0, 1, slice(2, 5)
TEXT = -1  # the feature of a token that has none


def text_tokens(ids: Ints, first_position: int) -> Ints:
    positions = first_position + np.arange(len(ids))
    return np.stack([ids, np.full_like(ids, TEXT), positions, positions, positions], axis=1)


def describe_tokens(sequences: Sequences, vocabulary: Vocabulary, clips: ClipSet) -> Ints:
    """Return the table of the tokens, [tokens, 5], and add their clips to `clips`.

    A frame pair that starts at position p has positions (p, p + row, p + column), and text resumes at
    p + max(rows, columns). Text has one position three times, which is all that a model without M-RoPE needs.
    """
    vocabulary.check(sequences.ids, sequences.name)
    tokens = text_tokens(sequences.ids, 0)
    advance = np.ones(len(tokens), dtype=np.int64)
    offset = np.zeros((len(tokens), 3), dtype=np.int64)
    for kind in ("image", "video"):
        media, merge = sequences.media(kind), clips.merge
        grids = np.array([clip.grid for clip in media], dtype=np.int64).reshape(-1, 3) // [1, merge, merge]
        where = find_placeholders(sequences, kind, vocabulary, merge)
        clip, within_clip = enumerate_runs(grids.prod(axis=1))
        _, rows, columns = grids[clip].T
        within_pair = within_clip % (rows * columns)

        tokens[where, FEATURE] = np.array([clips.add(item) for item in media], dtype=np.int64)[clip] + within_clip
        offset[where, 1], offset[where, 2] = np.divmod(within_pair, columns)
        advance[where] = np.where(within_pair == rows * columns - 1, np.maximum(rows, columns), 0)

    position = np.cumsum(advance) - advance
    sequence_start = np.maximum.accumulate(np.where(sequences.starts, position, 0))
    tokens[:, POSITION] = (position - sequence_start)[:, None] + offset
    return tokens

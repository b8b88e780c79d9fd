"""From token ids and grids to each token's feature and position, in whole-array steps."""

import numpy as np

from vlkernels.layout.spans import Ints, enumerate_runs, offsets_of
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import ClipSet
from vlkernels.packing.placeholders import Sequences, find_placeholders

# A token is a row of five integers. Two sequences can share a token when all five are equal.
ID, FEATURE, POSITION = 0, 1, slice(2, 5)
TEXT = -1  # the feature of a token that has none


def text_tokens(ids: Ints, first_position: int) -> Ints:
    positions = first_position + np.arange(len(ids))
    return np.stack([ids, np.full_like(ids, TEXT), positions, positions, positions], axis=1)


def describe_tokens(sequences: Sequences, architecture: Architecture, clips: ClipSet) -> Ints:
    """Return the table of the tokens, [tokens, 5], and add their clips to `clips`.

    A frame pair that starts at position p has positions (p, p + row, p + column), and text resumes at
    p + max(rows, columns). Text has one position three times, which is all that a model without M-RoPE needs.
    With a time axis, all the pairs of a video start at p, and the axis gives their first position.
    """
    vocabulary, axis = architecture.vocabulary, architecture.time_axis
    vocabulary.check(sequences.ids, sequences.name)
    tokens = text_tokens(sequences.ids, 0)
    advance = np.ones(len(tokens), dtype=np.int64)
    offset = np.zeros((len(tokens), 3), dtype=np.int64)
    time_scale = np.ones(len(tokens), dtype=np.int64)
    for kind in ("image", "video"):
        media, merge = sequences.media(kind), clips.merge
        grids = np.array([clip.grid for clip in media], dtype=np.int64).reshape(-1, 3) // [1, merge, merge]
        where = find_placeholders(sequences, kind, vocabulary, merge)
        clip, within_clip = enumerate_runs(grids.prod(axis=1))
        pairs, rows, columns = grids[clip].T
        pair, within_pair = np.divmod(within_clip, rows * columns)

        tokens[where, FEATURE] = np.array([clips.add(item) for item in media], dtype=np.int64)[clip] + within_clip
        offset[where, 1], offset[where, 2] = np.divmod(within_pair, columns)
        is_last, extent = within_pair == rows * columns - 1, np.maximum(rows, columns)
        if kind == "video" and media and axis:
            times = [axis.times(one.grid[0], seconds) for one, seconds in zip(media, sequences.seconds, strict=True)]
            first_pairs = offsets_of(np.array([one.grid[0] for one in media]))
            offset[where, 0] = np.concatenate([one.pairs for one in times])[first_pairs[clip] + pair]
            time_scale[where], length = np.array([(one.scale, one.length) for one in times])[clip].T
            if not times[0].has_rows_per_pair:
                offset[where, 1] = within_clip // (columns * pairs)
            is_last, extent = is_last & (pair == pairs - 1), np.maximum(extent, length)
        advance[where] = np.where(is_last, extent, 0)

    position = np.cumsum(advance) - advance
    sequence_start = np.maximum.accumulate(np.where(sequences.starts, position, 0))
    position -= sequence_start
    offset[:, 0] += position * (time_scale - 1)
    tokens[:, POSITION] = position[:, None] + offset
    return tokens

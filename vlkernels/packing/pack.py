"""A pack: a batch without padding, with each shared prompt once and each distinct clip once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vlkernels.layout.mask import Mask, spans_of
from vlkernels.layout.prefix_tree import share_prefixes
from vlkernels.layout.spans import Ints
from vlkernels.packing.clips import ClipSet
from vlkernels.packing.tokens import POSITION, text_tokens

NO_ROW = -1


@dataclass(frozen=True)
class Pack:
    """A tree of segments, stored depth first. A token sees its segment's earlier tokens and all of its ancestors."""

    tokens: Ints  # [rows, 5], as in `tokens.py`
    mask: Mask
    clips: ClipSet
    uses: Ints  # [rows] how many of the batch's tokens each row stands for

    @cached_property
    def segments(self) -> Ints:
        """[segments, 2] the first row of each, and one past its last."""
        return spans_of(self.mask)[:, :2]

    @cached_property
    def parents(self) -> Ints:
        """[segments] the segment that each continues, or NO_ROW for a root. A recurrent layer starts from its state."""
        spans = spans_of(self.mask).tolist()
        parents, ancestors = [], list[int]()
        for segment, (start, *_) in enumerate(spans):
            while ancestors and spans[ancestors[-1]][3] <= start:
                ancestors.pop()
            parents.append(ancestors[-1] if ancestors else NO_ROW)
            ancestors.append(segment)
        return np.array(parents, dtype=np.int64)


def pack_sequences(sequences: Sequence[Ints], clips: ClipSet, least_rows: int) -> tuple[Pack, Ints]:
    """The pack, and the row of each token of the sequences laid end to end."""
    pack, rows, _ = _pack(sequences, [[]] * len(sequences), clips, least_rows)
    all_rows = np.concatenate([np.empty(0, dtype=np.int64), *rows])
    np.add.at(pack.uses, all_rows, 1)
    return pack, all_rows


def pack_groups(
    prompts: Sequence[Ints], completions: Sequence[Sequence[Ints]], clips: ClipSet, least_rows: int
) -> tuple[Pack, Ints, Ints]:
    """The pack and, as [completions, longest], the row that predicts each completion token and that token's id."""
    # Every completion's positions restart where its prompt's end.
    tails = [
        [text_tokens(ids, prompt[-1, POSITION].max() + 1) for ids in group]
        for prompt, group in zip(prompts, completions, strict=True)
    ]
    pack, prompt_rows, tail_rows = _pack(prompts, tails, clips, least_rows)
    lengths = [len(ids) for group in completions for ids in group]
    predictors = np.full((len(lengths), max(lengths, default=0)), NO_ROW)
    targets = np.zeros_like(predictors)
    line = 0
    for prompt, group, group_rows in zip(prompt_rows, completions, tail_rows, strict=True):
        pack.uses[prompt] += len(group)
        for ids, rows in zip(group, group_rows, strict=True):
            pack.uses[rows] += 1
            # The prompt's last token predicts the first token of every completion.
            predictors[line, : len(ids)] = np.concatenate([prompt[-1:], rows])[:-1]
            targets[line, : len(ids)] = ids
            line += 1
    return pack, predictors, targets


def padded(pack: Pack, multiple: int) -> Pack:
    """The pack, ended by a spare sequence that brings its length to a multiple."""
    spare, spans = -pack.mask.tokens % multiple, spans_of(pack.mask)
    if not spare:
        return pack
    lengths, reaches = (spans[:, 1] - spans[:, 0]).tolist(), spans[:, 3].tolist()
    mask = Mask([*lengths, spare], [*reaches, pack.mask.tokens + spare], causal=True)
    zeros = np.zeros(spare, dtype=np.int64)
    return Pack(np.concatenate([pack.tokens, text_tokens(zeros, 0)]), mask, pack.clips, np.append(pack.uses, zeros))


def _pack(
    sequences: Sequence[Ints], tails: Sequence[Sequence[Ints]], clips: ClipSet, least_rows: int
) -> tuple[Pack, list[Ints], list[list[Ints]]]:
    tree = share_prefixes(sequences, tails) if sequences else None
    if tree is None or tree.mask.tokens < least_rows:
        # A model's modules, experts above all, do not run on no rows. So a pack with fewer tokens than there are ranks
        # gets one more sequence, which nothing sees and nothing counts. Its positions keep it from being shared.
        spare = text_tokens(np.zeros(least_rows, dtype=np.int64), -least_rows)
        tree = share_prefixes([*sequences, spare], [*tails, []])
    pack = Pack(tree.tokens, tree.mask, clips, np.zeros(tree.mask.tokens, dtype=np.int64))
    return pack, tree.rows[: len(sequences)], tree.tail_rows[: len(sequences)]

"""The attention mask of a pack."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import accumulate

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from vlkernels.layout.limits import check_token_count, whole_number
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_numpy


class Mask:
    """Which keys each query of a pack sees. Build one with `causal`, `bidirectional` or `shared_prefix`.

    Its size grows with the number of segments, not of tokens, and it belongs to no device.

    It holds up to 16,777,216 tokens. Zero lengths, and prompts without completions, are valid. Key k is visible to
    query q when `lo[k] <= q < hi[k]`:

    | Key | lo | hi |
    |---|---|---|
    | In a causal sequence | k | the end of the sequence |
    | In a bidirectional segment | the start of the segment | the end of the segment |
    | In a shared prompt | k | the end of the prompt's last completion |
    | In a completion | k | the end of that completion |
    """

    def __init__(self, lengths: Sequence[int], reaches: Sequence[int] | None, causal: bool) -> None:
        """Segment i has `lengths[i]` tokens, seen by queries up to index `reaches[i]`, or by itself alone if None."""
        bounds = [0, *accumulate(lengths)]
        self.tokens = bounds[-1]
        check_token_count(self.tokens)
        starts, stops = bounds[:-1], bounds[1:]
        columns = [starts, stops, starts, stops if reaches is None else list(reaches), [int(causal)] * len(starts)]
        if 0 in lengths:
            columns = [[value for value, length in zip(column, lengths, strict=True) if length] for column in columns]
        # A tensor, so that torch.compile takes a new mask as a new input and not as a new constant.
        # It keeps its values among fake tensors, so that a trace can count the visible pairs.
        with nullcontext() if torch.compiler.is_compiling() else unset_fake_temporarily():
            self._table = torch.tensor(columns, dtype=torch.int64, device="cpu").T.contiguous()

    @classmethod
    def causal(cls, lengths: Iterable[int]) -> "Mask":
        """Sequences laid end to end. A token sees itself and the earlier tokens of its sequence."""
        return cls(_checked_lengths(lengths, "lengths"), None, causal=True)

    @classmethod
    def bidirectional(cls, lengths: Iterable[int]) -> "Mask":
        """Segments laid end to end, such as frame pairs. A token sees its whole segment."""
        return cls(_checked_lengths(lengths, "lengths"), None, causal=False)

    @classmethod
    def shared_prefix(cls, groups: Iterable[tuple[int, Iterable[int]]]) -> "Mask":
        """`(prompt length, completion lengths)` groups. A completion sees its prompt and its own earlier tokens."""
        lengths: list[int] = []
        reaches: list[int] = []
        start = 0
        for index, group in enumerate(_as_list(groups, "groups")):
            if not isinstance(group, tuple | list) or len(group) != 2:
                raise TypeError(
                    f"group {index} must be a pair (prompt length, completion lengths) such as (100, [7, 9]), "
                    f"got {group!r}"
                )
            prompt = whole_number(group[0], f"the prompt length of group {index}", least=0)
            completions = _checked_lengths(group[1], f"group {index}'s completion lengths")
            stops = list(accumulate([start + prompt, *completions]))
            lengths += [prompt, *completions]
            reaches += [stops[-1], *stops[1:]]
            start = stops[-1]
        return cls(lengths, reaches, causal=True)

    def __len__(self) -> int:
        return self.tokens

    def __repr__(self) -> str:
        return f"Mask(tokens={self.tokens}, segments={len(self._table)})"


def spans_of(mask: Mask) -> Ints:
    return to_numpy(mask._table)


def _as_list(values: object, name: str) -> list[object]:
    if isinstance(values, torch.Tensor | np.ndarray):
        values = values.tolist()
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise TypeError(f"{name} must be a list, got {values!r}; put a single value in brackets")
    return list(values)


def _checked_lengths(values: object, name: str) -> list[int]:
    return [
        value if type(value) is int and value >= 0 else whole_number(value, f"{name}[{index}]", least=0)
        for index, value in enumerate(_as_list(values, name))
    ]

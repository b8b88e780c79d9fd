"""The keys and values of many sequences, in pages. A page that several sequences start with is stored once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.spans import Ints
from vlkernels.memory.sampling import PAGE_SIZE, SPARE_PAGES


@dataclass(frozen=True)
class PromptPages:
    """How some prompts of one pack fall into pages."""

    tokens: Ints  # [distinct pages, PAGE_SIZE] places in the pack; a partial page repeats its last
    pages: list[Ints]  # for each prompt, its pages among those

    @classmethod
    def of(cls, prompts: Sequence[Ints]) -> "PromptPages":
        """`prompts` holds the places of each one's tokens. Pages that end at one place are the same page."""
        paged = [np.pad(places, (0, -len(places) % PAGE_SIZE), "edge").reshape(-1, PAGE_SIZE) for places in prompts]
        tokens = np.concatenate([np.empty((0, PAGE_SIZE), dtype=np.int64), *paged])
        _, firsts, pages = np.unique(tokens[:, -1], return_index=True, return_inverse=True)
        return cls(tokens[firsts], np.split(pages, np.cumsum([len(one) for one in paged], dtype=np.int64))[:-1])


class KVCache:
    """A pool of pages with a count of each one's users. A layer's memory is allocated when it is first written."""

    def __init__(self, pages: int) -> None:
        self.layers: dict[int, Tensor] = {}  # [keys or values, pages, PAGE_SIZE, kv_heads, dim]
        self._users = np.zeros(pages, dtype=np.int64)
        self._users[:SPARE_PAGES] = 1
        self.free_count = pages - SPARE_PAGES

    def free_pages(self, count: int) -> Ints:
        """Return the lowest pages that nobody holds."""
        assert count <= self.free_count
        return np.flatnonzero(self._users == 0)[:count]

    def hold(self, pages: Ints) -> None:
        self.free_count -= int((self._users[pages] == 0).sum())
        self._users[pages] += 1

    def release(self, pages: Ints) -> None:
        self._users[pages] -= 1
        self.free_count += int((self._users[pages] == 0).sum())

    def write(self, layer: int, slots: Tensor, keys_values: Tensor) -> None:
        """Store [2, tokens, kv_heads, dim]. A token's slot is its page times PAGE_SIZE, plus its place in the page."""
        if layer not in self.layers:
            self.layers[layer] = keys_values.new_empty((2, len(self._users), PAGE_SIZE, *keys_values.shape[2:]))
        self.layers[layer].flatten(1, 2).index_copy_(1, slots, keys_values)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """Copy whole pages, in every layer."""
        for pages in self.layers.values():
            pages.index_copy_(1, targets, torch.index_select(pages, 1, sources))

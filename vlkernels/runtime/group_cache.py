"""The keys and values of one prompt and its samples, in pages, with the prompt's held once."""

from math import ceil

import torch
from torch import Tensor

PAGE_SIZE = 16


class GroupCache:
    """The prompt's whole pages come first. Each sample's own pages follow, and start with the rest of the prompt."""

    def __init__(self, prompt_tokens: int, samples: int, new_tokens: int, device: torch.device) -> None:
        self._shared = prompt_tokens // PAGE_SIZE
        self._own = ceil((prompt_tokens + new_tokens) / PAGE_SIZE) - self._shared
        self._pages = self._shared + samples * self._own
        pages = torch.arange(self._pages, dtype=torch.int32, device=device)
        shared, own = pages[: self._shared], pages[self._shared :]
        self.table = torch.cat([shared.expand(samples, -1), own.view(samples, self._own)], 1)
        self.layers: dict[int, Tensor] = {}  # [keys or values, pages, page size, kv_heads, dim]

    def write_prompt(self, layer: int, k: Tensor, v: Tensor) -> None:
        self.layers[layer] = k.new_empty((2, self._pages, PAGE_SIZE, *k.shape[1:]))
        shared = self._shared * PAGE_SIZE
        for pages, rows in zip(self.layers[layer], (k, v), strict=True):
            slots = pages.flatten(0, 1)
            slots[:shared] = rows[:shared]
            own = slots[shared:].unflatten(0, (len(self.table), self._own * PAGE_SIZE))
            own[:, : len(rows) - shared] = rows[shared:]

    def write_step(self, layer: int, table: Tensor, position: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add one token for each row of `table`, and return the layer's keys and values."""
        keys, values = self.layers[layer]
        place = table[:, position // PAGE_SIZE], position % PAGE_SIZE
        keys[place], values[place] = k, v
        return keys, values

"""The keys and values of one prompt and its samples, in pages, with the prompt's held once."""

from math import ceil

import torch
from torch import Tensor

PAGE_SIZE = 16


class GroupCache:
    """The prompt's whole pages come first. Each sample's own pages follow, and start with the rest of the prompt."""

    def __init__(self, prompt_tokens: int, samples: int, new_tokens: int, device: torch.device) -> None:
        shared, own = prompt_tokens // PAGE_SIZE, ceil((prompt_tokens % PAGE_SIZE + new_tokens) / PAGE_SIZE)
        self.prompt_tokens, self._pages = prompt_tokens, shared + samples * own
        self._shared_slots, self._own_slots = shared * PAGE_SIZE, own * PAGE_SIZE
        pages = torch.arange(self._pages, dtype=torch.int32, device=device)
        self.table = torch.cat([pages[:shared].expand(samples, -1), pages[shared:].view(samples, own)], 1)
        self.first_slots = prompt_tokens + self._own_slots * torch.arange(samples, device=device)  # of new tokens
        self.layers: dict[int, Tensor] = {}  # [keys or values, pages, page size, kv_heads, dim]

    def write_prompt(self, layer: int, k: Tensor, v: Tensor) -> None:
        self.layers[layer] = k.new_empty((2, self._pages, PAGE_SIZE, *k.shape[1:]))
        for shared, own, rows in zip(*self.parts(layer, 0), (k, v), strict=True):
            shared.copy_(rows[: self._shared_slots])
            own.copy_(rows[self._shared_slots :])

    def write_step(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """Add one token for each sample. `slots` is `first_slots` plus the number of tokens that each has so far."""
        self.layers[layer].flatten(1, 2).index_copy_(1, slots, torch.stack([k, v]))

    def parts(self, layer: int, new_tokens: int) -> tuple[Tensor, Tensor]:
        """Views of the shared rows, [2, rows, kv_heads, dim], and of the samples' own, [2, samples, rows, ...]."""
        slots, samples = self.layers[layer].flatten(1, 2), len(self.table)
        own = slots.narrow(1, self._shared_slots, samples * self._own_slots).unflatten(1, (samples, self._own_slots))
        return slots.narrow(1, 0, self._shared_slots), own.narrow(2, 0, self.prompt_tokens % PAGE_SIZE + new_tokens)

    def keep(self, samples: Tensor, new_tokens: int) -> None:
        """Drop the other samples, and move these to the front."""
        for layer in self.layers:
            _, own = self.parts(layer, new_tokens)
            own[:, : len(samples)] = own[:, samples]
        self.table, self.first_slots = self.table[: len(samples)], self.first_slots[: len(samples)]

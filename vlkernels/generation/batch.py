"""The completions that are being decoded. They fill the first rows of the batch, and join and leave between steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from vlkernels.generation.kv_cache import KVCache
from vlkernels.generation.options import GroupOptions
from vlkernels.generation.sampler import Sampler
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.memory.sampling import PAGE_SIZE, own_page_count
from vlkernels.runtime.recurrence import DeltaState


@dataclass(frozen=True)
class CachedPrompt:
    """What a prefill leaves for the samples of one prompt."""

    ids: Ints
    pages: Ints  # in the cache, with the last, partial one
    next_position: Ints  # [axes]
    logits: Tensor  # [vocabulary] of the first new token
    states: dict[int, DeltaState]  # of each recurrent layer, without the dimension of sequences


@dataclass(eq=False)
class Completion:
    """One sample of a group, while it waits and while it grows."""

    prompt: CachedPrompt
    group: GroupOptions
    sample: int  # its index in the group
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    own_pages: Ints = field(init=False)
    generator: torch.Generator = field(init=False)

    @property
    def own_page_count(self) -> int:
        return own_page_count(len(self.prompt.ids), self.group.max_new_tokens)

    def step_inputs(self) -> list[int]:
        """Return its last token, that token's slot in the cache, its count of keys, and its position on each axis."""
        before, prompt_tokens = len(self.tokens) - 1, len(self.prompt.ids)
        page, place = divmod(prompt_tokens % PAGE_SIZE + before, PAGE_SIZE)
        slot = self.own_pages[page] * PAGE_SIZE + place
        return [self.tokens[-1], slot, prompt_tokens + before + 1, *(self.prompt.next_position + before)]


class Batch:
    """Its tensors have `size` rows and never move, so that a CUDA graph can read them.

    Args:
        size: the most completions at once.
        max_pages: of one sequence, with its prompt.
    """

    def __init__(
        self,
        size: int,
        max_pages: int,
        cache: KVCache,
        sampler: Sampler,
        stop_tokens: frozenset[int],
        device: torch.device,
    ) -> None:
        self.size, self.cache, self.device = size, cache, device
        self._sampler, self._stop_tokens = sampler, stop_tokens
        self.running: list[Completion] = []
        self.table = torch.zeros((size, max_pages), dtype=torch.int32, device=device)  # each sequence's pages
        self.states: dict[int, DeltaState] = {}  # of each recurrent layer
        self._seen: Tensor | None = None  # [size, vocabulary], for the repetition penalty

    def has_room(self, pages: int) -> bool:
        return len(self.running) < self.size and pages <= self.cache.free_count

    def admit(self, waiting: Sequence[Completion]) -> int:
        """Add the first of one prompt's completions that fit, choose their first tokens, and return their number.

        Each already holds the prompt's pages.
        """
        first, prompt, own_count = len(self.running), waiting[0].prompt, waiting[0].own_page_count
        count = min(len(waiting), self.size - first, self.cache.free_count // own_count if own_count else self.size)
        own_pages = self.cache.free_pages(count * own_count).reshape(count, own_count)
        self.cache.hold(own_pages.ravel())
        for completion, pages in zip(waiting, own_pages, strict=False):
            completion.own_pages = pages
            completion.generator = completion.group.generator(completion.sample, self.device)
            self.running.append(completion)
        self._fill_rows(slice(first, first + count), prompt, own_pages)
        self.advance(prompt.logits.expand(count, -1), first)
        return count

    def advance(self, logits: Tensor, first: int = 0) -> None:
        """Give each completion from row `first` on its next token, and drop those that this ends."""
        completions = self.running[first:]
        seen = None if self._seen is None else self._seen[first : len(self.running)]
        tokens, logprobs = self._sampler.choose(logits, [completion.generator for completion in completions], seen)
        ended = []
        for row, (completion, token, logprob) in enumerate(zip(completions, tokens, logprobs, strict=True), first):
            completion.tokens.append(token)
            completion.logprobs.append(logprob)
            if token in self._stop_tokens or len(completion.tokens) == completion.group.max_new_tokens:
                ended.append(row)
        self._drop(ended)

    def state_tensors(self) -> list[Tensor]:
        return [part for state in self.states.values() for part in state]

    def _fill_rows(self, rows: slice, prompt: CachedPrompt, own_pages: Ints) -> None:
        """`own_pages` is [completions, pages]."""
        shared, partial = np.split(prompt.pages, [len(prompt.ids) // PAGE_SIZE])
        table = np.hstack([np.tile(shared, (len(own_pages), 1)), own_pages])
        self.table[rows, : table.shape[1]] = to_device(table, self.device)
        if len(partial):
            self.cache.copy(*to_device(np.stack([partial.repeat(len(own_pages)), own_pages[:, 0]]), self.device))

        for layer, state in prompt.states.items():
            if layer not in self.states:
                self.states[layer] = DeltaState(*(part.new_zeros((self.size, *part.shape)) for part in state))
            for batched, part in zip(self.states[layer], state, strict=True):
                batched[rows] = part

        if self._sampler.needs_seen_tokens:
            if self._seen is None:
                self._seen = torch.zeros((self.size, len(prompt.logits)), dtype=torch.bool, device=self.device)
            self._seen[rows] = to_device(np.isin(np.arange(len(prompt.logits)), prompt.ids), self.device)

    def _drop(self, rows: list[int]) -> None:
        """The last completions move into the rows that are left empty."""
        for row in rows:
            self.cache.release(np.concatenate([self.running[row].prompt.pages, self.running[row].own_pages]))
        count = len(self.running) - len(rows)
        empty = [row for row in rows if row < count]
        moved = [row for row in range(count, len(self.running)) if row not in rows]
        for target, source in zip(empty, moved, strict=True):
            self.running[target] = self.running[source]
        del self.running[count:]
        if moved:
            targets, sources = to_device(np.array([empty, moved]), self.device)
            for tensor in (self.table, *self.state_tensors(), *([] if self._seen is None else [self._seen])):
                tensor[targets] = tensor[sources]

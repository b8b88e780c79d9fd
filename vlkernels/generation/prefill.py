"""The pass over some prompts that leaves their keys, values and recurrent states with the ranks that decode them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from vlkernels.backends.transformers.job import ModelJob
from vlkernels.backends.transformers.kept.prompt_pass import PromptPass
from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.generation.batch import CachedPrompt
from vlkernels.generation.kv_cache import KVCache, PromptPages
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device, to_numpy
from vlkernels.memory.sampling import PAGE_SIZE
from vlkernels.ops.attention import checked_inputs
from vlkernels.packing.sample import PackedSamples
from vlkernels.packing.tokens import ID
from vlkernels.runtime.job import Request
from vlkernels.runtime.recurrence import DeltaInputs, DeltaState


@dataclass(frozen=True)
class PrefillPack:
    """Some prompts as one pack."""

    packed: PackedSamples
    prompts: Sequence[int]  # their indexes among all the prompts
    ranks: Sequence[Ints]  # for each, the rank that decodes each of its samples

    def places_for(self, rank: int) -> list[int]:
        """Return the places in `prompts` of those of which this rank decodes a sample."""
        return [place for place, ranks in enumerate(self.ranks) if rank in ranks]

    def pages_for(self, rank: int) -> PromptPages:
        return PromptPages.of([self.packed.rows[place] for place in self.places_for(rank)])


class PromptEnds(NamedTuple):
    """What the first new token needs of each prompt of a pack."""

    logits: Tensor  # [prompts, vocabulary]
    positions: Tensor  # [axes, prompts]
    states: dict[int, DeltaState]  # of each recurrent layer


WriteKeys = Callable[[int, Tensor, Tensor], None]  # takes a layer's index, and this rank's keys and values


class FreshPass(ModelJob):
    """A pass without gradients, which hands on each layer's keys and values as it goes and keeps none."""

    def __init__(self, packed: PackedSamples, new_tokens: int, parts: Parts, settings: PatchSettings) -> None:
        self._last_tokens = np.array([places[-1] for places in packed.rows])
        super().__init__(Request(packed.pack, self._last_tokens), parts, settings)
        self.forward.reserve(new_tokens)

    def prefill(self, lm: PreTrainedModel, write: WriteKeys) -> PromptEnds:
        self._write, self._states = write, dict[int, DeltaState]()
        (hidden,) = self.forward.hidden_states(lm, self)
        del self._write  # it holds the cache
        logits = self.parts.logits(self.selection.spread(hidden))
        return PromptEnds(logits, self.forward.next_positions(self, self._last_tokens), self._states)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: int) -> Tensor:
        _, k, v, _ = checked_inputs(k, k, v, scale, self.settings.backend)  # the last layer has fewer queries
        self._write(layer, k, v)
        return super().attend(q, k, v, scale, layer)

    def recur(self, inputs: DeltaInputs, layer: int) -> Tensor:
        out, self._states[layer] = self.recurrence.with_state(inputs, self._last_tokens)
        return out


class Prefill:
    """All ranks of a context-parallel group share the pass. Each caches only the prompts that it goes on with.

    Args:
        source: a pass that is yet to run, or one of `shared_prompts`. The cache's copy of those keys takes the room
            that their gradients will need later.
    """

    def __init__(self, prompts: PrefillPack, source: FreshPass | PromptPass) -> None:
        self._source, self.shard, parallelism = source, source.shard, source.shard.parallelism
        self.prompts, self.places = prompts, prompts.places_for(parallelism.cp_rank)
        self._pages_of_ranks = [prompts.pages_for(rank) for rank in range(parallelism.cp_size)]
        self._pages = self._pages_of_ranks[parallelism.cp_rank]

    @property
    def page_count(self) -> int:
        return len(self._pages.tokens)

    def fill(self, lm: PreTrainedModel, cache: KVCache) -> list[CachedPrompt]:
        """Write the pass to free pages, and return the prompts at `places`. The caller must hold their pages."""
        pages, source, write = cache.free_pages(self.page_count), self._source, partial(self._write, cache)
        self._route(pages)
        ends = source.prefill(lm, write) if isinstance(source, FreshPass) else _read_kept(source, write)
        positions = to_numpy(ends.positions)
        return [
            CachedPrompt(
                ids=self.shard.pack.tokens[self.prompts.packed.rows[place], ID],
                pages=pages[its_pages],
                next_position=positions[:, place],
                logits=ends.logits[place],
                states={layer: DeltaState(*(part[place] for part in state)) for layer, state in ends.states.items()},
            )
            for place, its_pages in zip(self.places, self._pages.pages, strict=True)
        ]

    def _write(self, cache: KVCache, layer: int, k: Tensor, v: Tensor) -> None:
        pairs = torch.stack([k, v], dim=1)[self._sent]  # [tokens, keys or values, kv_heads, dim]
        if comm := self.shard.parallelism.cp:
            pairs = comm.swap(pairs.split(self._send_counts), self._receive_counts)
        cache.write(layer, self._slots, pairs.transpose(0, 1))

    def _route(self, pages: Ints) -> None:
        """Work out which of its tokens this rank sends to each rank, and the slots of those that it receives."""
        shard, parallelism = self.shard, self.shard.parallelism
        wanted = [theirs.tokens.ravel() for theirs in self._pages_of_ranks]
        sent = [tokens[shard.owners[tokens] == parallelism.cp_rank] for tokens in wanted]
        self._sent = to_device(np.searchsorted(shard.rows, np.concatenate(sent)), shard.device)
        self._send_counts = [len(tokens) for tokens in sent]

        senders = shard.owners[wanted[parallelism.cp_rank]]
        slots = (pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()
        self._slots = to_device(slots[np.argsort(senders, kind="stable")], shard.device)
        self._receive_counts = np.bincount(senders, minlength=parallelism.cp_size).tolist()


def _read_kept(source: PromptPass, write: WriteKeys) -> PromptEnds:
    for layer, kept in source.keys.items():
        write(layer, *kept.tensors)
    states = {layer: DeltaState(*kept.tensors) for layer, kept in source.states.items()}
    return PromptEnds(source.logits.tensors[0], source.next_positions, states)

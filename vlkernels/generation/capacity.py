"""How large a rank's batch and cache can be, and whether FSDP's weights fit beside them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from vlkernels.backends.transformers.gathered_weights import bytes_to_gather
from vlkernels.backends.transformers.kept.budget import state_values
from vlkernels.backends.transformers.pack_sizes import sizing_of
from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.backends.transformers.wrappers import autocast_of, compute_device
from vlkernels.distributed.parallelism import Parallelism
from vlkernels.generation.options import GroupOptions, SamplingOptions
from vlkernels.generation.prefill import PrefillPack
from vlkernels.layout.limits import whole_number
from vlkernels.memory.checkpoint_levels import AUTO, read_budget, size_text
from vlkernels.memory.footprint import token_bytes
from vlkernels.memory.sampling import (
    PAGE_SIZE,
    SPARE_PAGES,
    BatchFootprint,
    CacheDemand,
    own_page_count,
    sequence_bytes,
)
from vlkernels.runtime.checkpoint_policy import Budget


class Capacity:
    """The memory of one rank's rollout. It raises if a budget that the caller gave is too small for any batch."""

    def __init__(
        self,
        prefills: Sequence[PrefillPack],
        groups: Sequence[GroupOptions],
        options: SamplingOptions,
        model: nn.Module,
        parts: Parts,
        settings: PatchSettings,
        are_kept: bool,
    ) -> None:
        demand = _demand(prefills, groups, Parallelism(settings.cp).cp_rank)
        self._max_sequences = whole_number(options.max_sequences, "max_sequences", least=1)
        self.max_pages = demand.longest
        with autocast_of(model):
            sizing = replace(sizing_of(model, parts, settings, router_logits=False), fixed=0)  # no gradients
        each = sequence_bytes(parts.architecture.vocabulary.size, state_values(parts.architecture))
        self._batch = BatchFootprint(demand, token_bytes(sizing), each)
        self._least_bytes = self._batch.least_bytes
        self._weight_bytes = bytes_to_gather(model)

        given = read_budget(options.memory_budget, "memory_budget")
        if isinstance(given, int) and given < self._least_bytes:
            raise ValueError(
                f"memory_budget is {size_text(given)}, but one sample needs {size_text(self._least_bytes)} with the "
                "prompts of its prefill; give it that much, or use fewer frames or new tokens"
            )
        self._bytes: float = given if isinstance(given, int) else math.inf
        weight, device = next(parts.decoder.parameters()), compute_device(parts.decoder)
        if given == AUTO and (free := Budget.of(AUTO, weight, device)):
            tokens = max((len(prefill.packed.pack.tokens) for prefill in prefills), default=1)
            prefill = 0 if are_kept else sizing.of(-(-tokens // settings.cp_size), 1).working
            self._bytes = free.device_bytes - prefill

    @property
    def holds_weights(self) -> bool:
        """Whether FSDP's gathered weights leave room for a sample."""
        return self._weight_bytes + self._least_bytes <= self._bytes

    def sizes(self, with_weights: bool) -> tuple[int, int]:
        """Return the sequences of the batch and the pages of the cache. Both are enough for one sample."""
        return self._batch.sizes_within(self._bytes - with_weights * self._weight_bytes, self._max_sequences)


def _demand(prefills: Sequence[PrefillPack], groups: Sequence[GroupOptions], rank: int) -> CacheDemand:
    demand = CacheDemand()
    for prefill in prefills:
        prompt_pages = len(prefill.pages_for(rank).tokens)
        demand = replace(demand, all_pages=demand.all_pages + prompt_pages)
        for place in prefill.places_for(rank):
            tokens, samples = len(prefill.packed.rows[place]), int((prefill.ranks[place] == rank).sum())
            own = own_page_count(tokens, groups[prefill.prompts[place]].max_new_tokens)
            demand = CacheDemand(
                sequences=demand.sequences + samples,
                all_pages=demand.all_pages + samples * own,
                fewest_pages=max(demand.fewest_pages, SPARE_PAGES + prompt_pages + own),
                longest=max(demand.longest, tokens // PAGE_SIZE + own),
            )
    return demand

"""How large a rank's batch and cache can be, and whether FSDP's weights fit beside them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from vlkernels.backends.transformers.gathered_weights import bytes_to_gather
from vlkernels.backends.transformers.pack_sizes import sizing_of
from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.backends.transformers.wrappers import autocast_of, compute_device
from vlkernels.distributed.parallelism import Parallelism
from vlkernels.generation.kv_cache import PAGE_SIZE, SPARE_PAGES, own_page_count
from vlkernels.generation.options import GroupOptions, SamplingOptions
from vlkernels.generation.prefill import PrefillPack
from vlkernels.layout.limits import whole_number
from vlkernels.memory.checkpoint_levels import AUTO, read_budget, size_text
from vlkernels.packing.architecture import LINEAR_ATTENTION, Architecture
from vlkernels.runtime.checkpoint_policy import Budget

_BYTES_PER_LOGIT = 40  # the sampler's fp32 copies, with the sort of top-p


@dataclass(frozen=True)
class _Demand:
    """What one rank's samples ask of the cache."""

    sequences: int = 0
    all_pages: int = SPARE_PAGES  # if they all run at once
    fewest_pages: int = SPARE_PAGES  # if they run one at a time
    longest: int = 1  # the pages of one sequence, with its prompt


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
        self._demand = _demand(prefills, groups, Parallelism(settings.cp).cp_rank)
        self._max_sequences = whole_number(options.max_sequences, "max_sequences", least=1)
        self.max_pages = self._demand.longest
        with autocast_of(model):
            sizing = replace(sizing_of(model, parts, settings, router_logits=False), fixed=0)  # no gradients
        self._page_bytes = max(1, PAGE_SIZE * 2 * sum(layer.keys for layer in sizing.layers) * sizing.setup.element)
        self._sequence_bytes = _sequence_bytes(parts.architecture)
        self._least_bytes = self._demand.fewest_pages * self._page_bytes + self._sequence_bytes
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
        demand = self._demand
        spare = max(0, self._bytes - with_weights * self._weight_bytes - self._least_bytes)
        sequences = int(min(self._max_sequences, max(1, demand.sequences), 1 + spare / 2 / self._sequence_bytes))
        spare -= (sequences - 1) * self._sequence_bytes
        return sequences, int(min(demand.all_pages, demand.fewest_pages + spare / self._page_bytes))


def _demand(prefills: Sequence[PrefillPack], groups: Sequence[GroupOptions], rank: int) -> _Demand:
    demand = _Demand()
    for prefill in prefills:
        prompt_pages = len(prefill.pages_for(rank).tokens)
        demand = replace(demand, all_pages=demand.all_pages + prompt_pages)
        for place in prefill.places_for(rank):
            tokens, samples = len(prefill.packed.rows[place]), int((prefill.ranks[place] == rank).sum())
            own = own_page_count(tokens, groups[prefill.prompts[place]].max_new_tokens)
            demand = _Demand(
                sequences=demand.sequences + samples,
                all_pages=demand.all_pages + samples * own,
                fewest_pages=max(demand.fewest_pages, SPARE_PAGES + prompt_pages + own),
                longest=max(demand.longest, tokens // PAGE_SIZE + own),
            )
    return demand


def _sequence_bytes(architecture: Architecture) -> int:
    """Count a sequence's logits and recurrent states. The check of a CUDA graph holds the states twice."""
    size = _BYTES_PER_LOGIT * architecture.vocabulary.size
    if net := architecture.delta_net:
        size += 2 * architecture.layers.count(LINEAR_ATTENTION) * 4 * net.value_heads * net.key_dim * net.value_dim
    return size
